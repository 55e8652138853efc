#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "sievelet/context.hpp"
#include "sievelet/view.hpp"

namespace sievelet {

/// What a box's four numbers are.
enum class BoxFormat : std::uint8_t {
  xyxy,    ///< two corners
  xywh,    ///< a corner and a size
  cxcywh,  ///< a centre and a size
};

/// Which boxes take part in `nms`, and which suppress each other.
struct NmsOptions {
  double iou_threshold = 0.5;        ///< a box goes if its IoU with a kept one is greater
  std::optional<View> classes = {};  ///< `[..., n]`; only boxes of one class suppress each other
  std::optional<View> counts = {};   ///< `[...]`; only the first so many boxes take part
  BoxFormat box_format = BoxFormat::xyxy;
  std::optional<double> score_threshold = {};  ///< only greater scores take part
  std::optional<std::int64_t> top_k = {};      ///< only the best so many take part
};

/// Results are padded, so that nothing waits for their size.
struct Kept {
  View indices;  ///< int64 `[..., max_out]`, the best first, then -1
  View count;    ///< int64 `[...]`
};

/// Greedy non-maximum suppression of `boxes [..., n, 4]` by `scores [..., n]`, with the results of
/// torchvision on the CPU.
void nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
         const NmsOptions& options = {});

/// The exact IoU of two rectangles, or ProbIoU, which compares their Gaussians.
enum class Overlap : std::uint8_t { polygon, probiou };

struct RotatedOptions {
  Overlap overlap = Overlap::polygon;
  /// Otherwise a box goes if any better one overlaps it, kept or not, as in ultralytics.
  bool greedy = true;
};

/// As `nms`, for `boxes [..., n, 5]`: a centre, a size, and the angle in radians from the x axis
/// towards the y axis. They are computed in float32, and `options.box_format` does not apply.
void nms_rotated(const Context& context, const View& boxes, const View& scores, const Kept& kept,
                 const NmsOptions& options = {}, const RotatedOptions& rotated = {});

/// How Soft-NMS lowers a score: by `1 - IoU`, or by `exp(-IoU^2 / sigma)`.
enum class Decay : std::uint8_t { linear, gaussian };

struct SoftNmsOptions {
  /// `iou_threshold` applies to linear decay only; `score_threshold` to decayed scores too.
  NmsOptions nms = {.iou_threshold = 0.3, .score_threshold = 0.001};
  Decay decay = Decay::linear;
  double sigma = 0.5;
};

/// Lowers the scores of overlapping boxes in place of removing them. `new_scores` is float32
/// `[..., max_out]`, padded with zeros.
void soft_nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
              const View& new_scores, const SoftNmsOptions& options = {});

/// The arguments of MXNet's `box_nms`. Its "corner" is `xyxy`, its "center" `cxcywh`.
struct BoxNmsOptions {
  float overlap_thresh = 0.5F;
  float valid_thresh = 0;
  std::int64_t topk = -1;
  int coord_start = 2;
  int score_index = 1;
  int id_index = -1;
  int background_id = -1;
  bool force_suppress = false;
  BoxFormat in_format = BoxFormat::xyxy;
  BoxFormat out_format = BoxFormat::xyxy;
};

/// Moves the surviving rows of `data [..., n, k]` to the front of `out`, and fills the rest with
/// -1. `sources`, int64 `[..., n]`, gets the row that each came from.
void box_nms(const Context& context, const View& data, const View& out,
             const BoxNmsOptions& options = {}, const std::optional<View>& sources = std::nullopt);

/// Workspace bytes for `nms`, `nms_rotated`, `soft_nms` or `box_nms`, on up to `images` sets of up
/// to `boxes` boxes.
std::size_t nms_workspace(Device device, std::int64_t images, std::int64_t boxes);

/// The inputs and the attribute of ONNX's NonMaxSuppression.
struct OnnxNmsOptions {
  std::int64_t max_output_boxes_per_class = 0;
  float iou_threshold = 0;
  std::optional<float> score_threshold = {};
  bool center_point_box = false;
};

/// From `boxes [batch, n, 4]` and `scores [batch, classes, n]`. `kept.indices` is
/// `[batch * classes * min(n, max_output_boxes_per_class), 3]`, and `kept.count` a scalar.
void onnx_nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
              const OnnxNmsOptions& options = {});
/// Workspace bytes for `onnx_nms` on scores of this shape. No data is read.
std::size_t onnx_nms_workspace(const View& scores, const OnnxNmsOptions& options = {});

}  // namespace sievelet

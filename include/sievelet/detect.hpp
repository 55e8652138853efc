#pragma once

#include <array>
#include <span>

#include "sievelet/nms.hpp"

namespace sievelet {

/// What turns a head's logits into scores.
enum class ScoreActivation : std::uint8_t { none, sigmoid, softmax };

/// How `detect` decodes, filters and suppresses boxes.
struct DetectOptions {
  /// `[..., n, 4]` corners. With them, `boxes` holds deltas as in Faster R-CNN.
  std::optional<View> anchors = {};
  std::array<float, 4> box_weights = {1, 1, 1, 1};  ///< what the deltas are divided by
  BoxFormat box_format = BoxFormat::xyxy;           ///< of boxes without anchors

  ScoreActivation activation = ScoreActivation::none;
  /// `[..., n]`; multiplies each class's score, after a sigmoid if there is an activation.
  std::optional<View> objectness = {};
  std::optional<int> background = {};  ///< a class that is never detected
  bool multi_label = true;             ///< every class of a box competes, not just its best
  std::optional<View> counts = {};     ///< `[...]`; only the first so many boxes take part
  std::optional<double> score_threshold = {};

  /// The number of boxes in each level of a feature pyramid. Each level has its own `top_k`, and
  /// unless `across_levels` is set, its own suppression.
  std::span<const std::int64_t> levels = {};
  bool across_levels = false;
  std::optional<std::int64_t> top_k = {};
  bool top_k_per_class = false;

  /// Clips boxes to a height and width: one for all, or `[..., 2]` on the device.
  std::optional<std::array<float, 2>> image_size = {};
  std::optional<View> image_sizes = {};
  std::optional<float> min_size = {};  ///< drops boxes with a shorter side, after `top_k`

  bool agnostic = false;  ///< boxes of different classes suppress each other too
  double iou_threshold = 0.5;

  /// The classes to keep, each below 4,096. Without `multi_label`, a box's best is chosen first.
  std::optional<std::span<const std::int64_t>> classes = {};
  std::optional<View> class_thresholds = {};  ///< `[..., classes]`; only greater scores take part

  /// `[..., n]` in radians, as in `nms_rotated`. `box_format` must be `cxcywh`.
  std::optional<View> angles = {};
  RotatedOptions rotated = {};
};

/// The results of `detect`. They are padded with zeros, or with -1 for `classes` and `indices`.
struct Detections {
  View boxes;    ///< float32 `[..., max_out, 4]` corners; with angles, `[..., max_out, 5]`
  View scores;   ///< float32 `[..., max_out]`, falling
  View classes;  ///< int64 `[..., max_out]`
  View indices;  ///< int64 `[..., max_out]`: which of the n boxes
  View count;    ///< int64 `[...]`
};

/// Turns a detection head's raw outputs into its detections, in one launch. `scores` is
/// `[..., n, classes]`; `boxes` is `[..., n, 4]`, or `[..., n, classes, 4]`.
void detect(const Context& context, const View& boxes, const View& scores,
            const Detections& detections, const DetectOptions& options = {});

/// Workspace bytes for these options and scores of this shape, or with fewer images or boxes.
std::size_t detect_workspace(const View& scores, const DetectOptions& options = {});

}  // namespace sievelet

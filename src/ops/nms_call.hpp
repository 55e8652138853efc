// One call of the NMS engine, checked and described. Each dialect builds one; the bindings use it
// to size results and the workspace.
#pragma once

#include <string>

#include "core/checks.hpp"
#include "device/partition.hpp"
#include "plan/nms.hpp"

namespace sievelet {

class NmsCall {
 public:
  static NmsCall for_nms(const View& boxes, const View& scores, const NmsOptions& options);
  static NmsCall for_rotated(const View& boxes, const View& scores, const NmsOptions& options,
                             const RotatedOptions& rotated);
  static NmsCall for_soft_nms(const View& boxes, const View& scores, const SoftNmsOptions& options);
  static NmsCall for_box_nms(const View& data, const BoxNmsOptions& options);
  static NmsCall for_onnx_nms(const View& boxes, const View& scores, const OnnxNmsOptions& options);
  static NmsCall for_detect(const View& boxes, const View& scores, const DetectOptions& options);

  [[nodiscard]] const Shape& images() const { return images_; }
  /// The most boxes that an image can keep.
  [[nodiscard]] int64_t most_kept() const;

  /// Sets the number of results for each image, which `write_to` then checks shapes against.
  void limit(int64_t max_out);
  void write_to(NmsJob::Name field, const char* name, const View& view, DType dtype,
                const Shape& each);
  void write_to(const Kept& kept);
  void write_to(const Detections& detections);

  /// Without a stream, enough for any.
  [[nodiscard]] size_t workspace_bytes(PlannedStream stream = {}) const;
  void run(const Context& context) const;
  [[nodiscard]] std::string explain(PlannedStream stream = {}) const;

 private:
  NmsCall(const Shape& images, int64_t boxes, int64_t classes, Device device);

  /// `view` must broadcast to the images' shape followed by `each`.
  void read_from(NmsJob::Name field, const char* name, const View& view, DTypes allowed,
                 const Shape& each);
  void bind(NmsJob::Name field, const View& view, const Shape& each);
  [[nodiscard]] Shape whole(const Shape& each) const;

  void set_thresholds(double iou_threshold, std::optional<double> score_threshold,
                      std::optional<int64_t> top_k);
  /// After `set_thresholds`.
  void set_rotated(const RotatedOptions& options);
  /// All that decides which scores become candidates, and how many of them are held.
  void set_selection(const DetectOptions& options);
  void set_levels(const DetectOptions& options);
  void set_classes(std::span<const int64_t> classes, int64_t class_count);

  friend size_t detect_workspace(const View& scores, const DetectOptions& options);

  NmsJob job_;
  Shape images_;
  Device device_;
};

/// `max_out` as the last axis of a result gives it.
int64_t results_in(const char* name, const View& view);

}  // namespace sievelet

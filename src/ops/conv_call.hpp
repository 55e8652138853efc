// One call of `conv2d`, checked and planned. The bindings and `Graph` use it to size the result and
// the workspace without planning twice.
#pragma once

#include "core/workspace.hpp"
#include "device/partition.hpp"
#include "ops/product_checks.hpp"
#include "ops/windows.hpp"

namespace sievelet {

class ProgramBuilder;

/// How to quantize a float x, in place of a dynamic scale for each image.
struct StaticGrid {
  double scale = 1;
  double zero_point = 0;
  DType dtype = DType::int8;
};

class ConvCall {
 public:
  /// The arguments must outlive the call.
  ConvCall(const Operand& x, const Weight& w, const ConvOptions& options, PlannedStream stream = {},
           std::optional<StaticGrid> grid = {});

  [[nodiscard]] const Shape& result_shape() const { return result_shape_; }
  /// What the result is unless the caller asks for something else.
  [[nodiscard]] DType default_dtype() const { return arguments().default_dtype(); }

  /// For this very call; and for any like it with fewer or smaller images, or other strides.
  [[nodiscard]] size_t workspace_bytes() const { return regions_.workspace_bytes(); }
  [[nodiscard]] size_t most_workspace_bytes() const;

  void run(const Context& context, const View& y) const;
  [[nodiscard]] std::string explain() const;
  /// Predicted, with the passes over x.
  [[nodiscard]] double microseconds() const;
  /// Every plan that can run the call; none if there is nothing to multiply.
  [[nodiscard]] std::vector<Plan> candidates() const;

 private:
  /// Where each array starts in the workspace.
  struct Places {
    size_t copy = 0;
    size_t search = 0;
    size_t scales = 0;
    size_t window_sums = 0;
    size_t split_sums = 0;
  };

  [[nodiscard]] Filter checked_filter() const;
  void check_arguments() const;
  void plan();
  Places reserve(Regions& regions, bool copies, bool sums_windows, int64_t split_sums) const;

  [[nodiscard]] ProductArguments arguments() const {
    return {x_, weight_, options_.bias, options_.epilogue};
  }
  [[nodiscard]] const View& x_values() const { return *x_.values.array; }
  [[nodiscard]] const Layout& layout() const { return weight_.layout; }
  [[nodiscard]] bool on_gpu() const { return weight_.device.is_cuda(); }
  [[nodiscard]] bool is_dynamic() const { return !is_byte(x_values().dtype) && !grid_; }
  [[nodiscard]] bool sums_windows() const;
  [[nodiscard]] Parameter zero_point() const { return grid_ ? grid_->zero_point : x_.zero_point; }
  /// A GPU's fused epilogue reads scales by pixel, so those of images are repeated for it.
  [[nodiscard]] bool repeats_scales() const;
  [[nodiscard]] bool can_read_in_place() const;

  /// The channels-last copy of x that the kernel reads.
  [[nodiscard]] View copy_in(std::byte* workspace) const;
  /// A `[B, 1, OH, OW]` array.
  [[nodiscard]] View per_pixel(std::byte* data, DType dtype) const;
  [[nodiscard]] View split_sums_in(std::byte* workspace) const;

  void set_head(ProgramBuilder& builder, bool exact, std::byte* workspace) const;
  /// Runs the passes over x.
  Convolution prepare(const Context& context, std::byte* workspace) const;

  const Operand& x_;
  const Weight::Packed& weight_;
  const ConvOptions& options_;
  const DeviceFacts& device_;  ///< as much of it as the stream has
  const std::optional<StaticGrid> grid_;
  const Filter filter_;
  const Windows windows_;
  Shape result_shape_;

  Convolution conv_{};  ///< without the address of a copy
  bool multiplies_ = false;
  bool copies_ = false;
  ProductSize size_;
  Plan plan_;
  Regions regions_;
  Places places_;
};

}  // namespace sievelet

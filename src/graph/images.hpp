// The nodes on `[B, C, H, W]` images: `conv2d` and the pools.
#pragma once

#include "graph/schedule.hpp"
#include "ops/conv_call.hpp"

namespace sievelet::graph {

ConvGeometry geometry_of(const Node& node);
void set_geometry(Node& node, const ConvGeometry& geometry);

/// The shape of such a node's result: as it is known before a call, and in one.
Dimensions image_dimensions(const Definition& definition, const Node& node);
Shape image_shape(const Definition& definition, const Node& node, const Shape& x);

/// Has a convolution quantize its own input, and an average pool its own result.
void fuse_images(const Definition& definition, std::span<const ValueId> outputs,
                 std::vector<Kernel>& kernels);

void run_pool(const Context& context, const Node& node, const Operand& x, const Operand& y);

/// A convolution and its epilogue, in one call of a graph.
class ConvLaunch {
 public:
  /// Checks the arguments, which must outlive it. `views` has each value's.
  ConvLaunch(const Definition& definition, const Kernel& kernel, std::span<const View> views,
             const Operand& x, const Epilogue& epilogue, PlannedStream stream);
  ConvLaunch(const ConvLaunch&) = delete;
  ConvLaunch& operator=(const ConvLaunch&) = delete;

  /// With `most`, the bytes cover fewer and smaller images too.
  [[nodiscard]] size_t workspace_bytes(bool most) const;
  [[nodiscard]] std::string explain() const { return call_.explain(); }
  void run(const Context& context, const View& y) const;

 private:
  /// Of the convolution's own result in float32.
  [[nodiscard]] size_t float_bytes() const;

  const Epilogue& epilogue_;
  const bool may_enlarge_;
  const bool is_enlarged_;  ///< by an operand, so that the epilogue is a pass of its own
  const ConvOptions options_;
  const ConvCall call_;
};

}  // namespace sievelet::graph

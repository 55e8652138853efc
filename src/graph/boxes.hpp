// The nodes that select boxes: `nms`, `onnx_nms` and `detect`.
#pragma once

#include "graph/definition.hpp"

namespace sievelet::graph {

constexpr bool selects_boxes(Operator op) { return op >= Operator::nms; }

/// `results_of` for these nodes.
std::vector<ValueFacts> box_results(const Definition& definition, const Node& node);

/// One such node in one call. `views` has an entry for each value, and `results` are the node's.
class BoxCall {
 public:
  BoxCall(const Node& node, std::span<const View> views) : node_(node), views_(views) {}

  void set_shapes(std::span<View> results) const;
  /// Checks the arguments. With `most`, the bytes cover fewer images and boxes too.
  [[nodiscard]] size_t workspace_bytes(bool most) const;
  void run(const Context& context, std::span<const View> results) const;

 private:
  [[nodiscard]] const View& boxes() const { return views_[node_.inputs[0]]; }
  [[nodiscard]] const View& scores() const { return views_[node_.inputs[1]]; }
  [[nodiscard]] std::optional<View> optional(int input) const;
  [[nodiscard]] NmsOptions nms_options() const;
  [[nodiscard]] DetectOptions detect_options() const;
  /// The number of results for each image; in ONNX's dialect, for each class of each.
  [[nodiscard]] std::int64_t max_out() const;

  const Node& node_;
  std::span<const View> views_;
};

}  // namespace sievelet::graph

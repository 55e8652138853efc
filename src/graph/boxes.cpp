#include "graph/boxes.hpp"

#include <algorithm>

#include "core/views.hpp"
#include "graph/dimensions.hpp"
#include "ops/nms_call.hpp"

namespace sievelet::graph {
namespace {

/// An input, and its shape in a call of one image.
struct Role {
  const char* name;
  Shape each;
};

void check_plain_options(const Node& node) {
  const DetectOptions& detect = node.detect;
  if (node.nms.classes || node.nms.counts || detect.anchors || detect.objectness || detect.counts ||
      detect.image_sizes || !detect.levels.empty()) {
    fail("the options hold an array; expected it among the values");
  }
  if (detect.classes || detect.class_thresholds || detect.angles) {
    fail(
        "classes, angles or a threshold for each class are given; expected them only outside a "
        "graph");
  }
  if (node.op == Operator::detect && !node.max_out) fail("max_out is missing; expected a number");
}

/// Has the operator itself check the types and the options, in a call of the least size.
void rehearse(const Definition& definition, const Node& node, const Dimension& classes) {
  int64_t n = node.levels.empty() ? 1 : 0;
  for (const int64_t level : node.levels) n += std::clamp<int64_t>(level, 0, max_candidates);
  const int64_t c =
      is_fixed(classes) ? classes.extent : std::max(node.detect.background.value_or(0), 0) + 1LL;
  std::vector<Role> roles;
  if (node.op == Operator::nms) {
    roles = {{"boxes", {n, 4}}, {"scores", {n}}, {"classes", {n}}, {"counts", {}}};
  } else if (node.op == Operator::onnx_nms) {
    roles = {{"boxes", {1, n, 4}}, {"scores", {1, 1, n}}};
  } else {
    roles = {{"boxes", {n, 4}},   {"scores", {n, c}}, {"anchors", {n, 4}},
             {"objectness", {n}}, {"counts", {}},     {"image_sizes", {2}}};
  }
  Node small = node;
  std::vector<View> views;
  for (size_t index = 0; index < roles.size(); ++index) {
    if (index >= 2 && node.inputs[index] == none) continue;
    const auto& [name, each] = roles[index];
    const ValueFacts& given = definition.at(node.inputs[index]);
    if (given.number) fail_type(name, " is a number; expected an array");
    if (std::ssize(given.shape) < each.rank() ||
        (node.op == Operator::onnx_nms && given.shape.size() != 3)) {
      fail(name, " has shape ", describe(given.shape), "; expected ", each.rank(),
           node.op == Operator::onnx_nms ? " axes" : " or more axes");
    }
    small.inputs[index] = static_cast<ValueId>(views.size());
    views.emplace_back(nullptr, given.dtype, each);
  }
  (void)BoxCall(small, views).workspace_bytes(false);
}

ValueFacts integers(const Dimensions& shape) { return {.dtype = DType::int64, .shape = shape}; }

}  // namespace

std::vector<ValueFacts> box_results(const Definition& definition, const Node& node) {
  const Dimensions& boxes = definition.at(node.inputs[0]).shape;
  const Dimensions& scores = definition.at(node.inputs[1]).shape;
  check_plain_options(node);
  rehearse(definition, node, scores.empty() ? Dimension() : scores.back());
  if (node.op == Operator::onnx_nms) return {integers({-1, 3}), integers({})};
  if (node.op == Operator::nms) {
    const auto images = broadcast(without_last(boxes, 2), without_last(scores, 1));
    if (!images) {
      fail("scores has shape ", describe(scores), "; expected ", describe(without_last(boxes, 1)),
           " for boxes of shape ", describe(boxes));
    }
    const Dimension kept = node.max_out ? *node.max_out : node.nms.top_k ? -1 : scores.back();
    return {integers(followed_by(*images, {kept})), integers(*images)};
  }
  const Dimensions images = without_last(scores, 2);
  const Dimensions each = followed_by(images, {node.max_out.value_or(0)});
  return {{.shape = followed_by(each, {4})},
          {.shape = each},
          integers(each),
          integers(each),
          integers(images)};
}

std::optional<View> BoxCall::optional(int input) const {
  const ValueId value = node_.inputs[input];
  return value == none ? std::nullopt : std::optional(views_[value]);
}

NmsOptions BoxCall::nms_options() const {
  NmsOptions options = node_.nms;
  options.classes = optional(2);
  options.counts = optional(3);
  return options;
}

DetectOptions BoxCall::detect_options() const {
  DetectOptions options = node_.detect;
  options.anchors = optional(2);
  options.objectness = optional(3);
  options.counts = optional(4);
  options.image_sizes = optional(5);
  options.levels = node_.levels;
  return options;
}

int64_t BoxCall::max_out() const {
  const int64_t n = scores().shape[-1];
  if (node_.op == Operator::onnx_nms) {
    return std::clamp<int64_t>(node_.onnx_nms.max_output_boxes_per_class, 0, n);
  }
  return node_.max_out.value_or(std::min(n, node_.nms.top_k.value_or(n)));
}

void BoxCall::set_shapes(std::span<View> results) const {
  if (node_.op == Operator::onnx_nms) {
    results[0].shape = {appended(leading(scores().shape, 2), {max_out()}).elements(), 3};
    return;
  }
  const Shape images =
      node_.op == Operator::nms
          ? sievelet::broadcast(leading(boxes().shape, -2), leading(scores().shape, -1))
                .value_or(leading(boxes().shape, -2))  // refused later
          : leading(scores().shape, -2);
  for (View& result : results) result.shape = appended(images, {max_out()});
  if (node_.op == Operator::detect) results[0].shape.push_back(4);
  results.back().shape = images;
}

size_t BoxCall::workspace_bytes(bool most) const {
  if (node_.op == Operator::onnx_nms) {
    NmsCall::for_onnx_nms(boxes(), scores(), node_.onnx_nms);
    return onnx_nms_workspace(scores(), node_.onnx_nms);
  }
  NmsCall call = node_.op == Operator::nms
                     ? NmsCall::for_nms(boxes(), scores(), nms_options())
                     : NmsCall::for_detect(boxes(), scores(), detect_options());
  call.limit(max_out());
  if (!most) return call.workspace_bytes();
  return node_.op == Operator::nms
             ? nms_workspace(boxes().device, call.images().elements(), scores().shape[-1])
             : detect_workspace(scores(), detect_options());
}

void BoxCall::run(const Context& context, std::span<const View> results) const {
  if (node_.op == Operator::nms) {
    nms(context, boxes(), scores(), {results[0], results[1]}, nms_options());
  } else if (node_.op == Operator::onnx_nms) {
    onnx_nms(context, boxes(), scores(), {results[0], results[1]}, node_.onnx_nms);
  } else {
    detect(context, boxes(), scores(), {results[0], results[1], results[2], results[3], results[4]},
           detect_options());
  }
}

}  // namespace sievelet::graph

// The public `Graph`: each method fills in a `Node`.
#include "sievelet/graph.hpp"

#include "core/checks.hpp"
#include "graph/images.hpp"
#include "graph/state.hpp"

namespace sievelet {

using graph::Node;
using graph::none;
using graph::Operator;
using graph::ValueId;
using Value = Graph::Value;

/// Between the values that users hold and the numbers that nodes do.
struct Graph::Edges {
  State& state;

  [[nodiscard]] Value value(ValueId id) const { return {&state, id}; }

  [[nodiscard]] ValueId id(const std::optional<Value>& given) const {
    if (!given) return none;
    if (given->graph_ == nullptr) {
      return state.add({.op = Operator::number, .number = given->number_});
    }
    if (given->graph_ != &state) {
      fail("a value belongs to another graph; expected one of this graph");
    }
    return given->id_;
  }

  [[nodiscard]] Value add(Node node, std::initializer_list<std::optional<Value>> inputs) const {
    for (const std::optional<Value>& input : inputs) node.inputs.push_back(id(input));
    return value(state.add(std::move(node)));
  }

  [[nodiscard]] Value after(Value first, int later) const { return value(first.id_ + later); }

  /// A part of a quantized value's grid.
  [[nodiscard]] Value part(Value q, ValueId graph::ValueFacts::*member, double otherwise) const {
    const graph::ValueFacts& facts = state.definition().at(id(q));
    check_dtype("q", facts.dtype, byte_types);
    return facts.*member == none ? otherwise : value(facts.*member);
  }
};

Graph::Graph(Device device) : state_(std::make_shared<State>(device)) {}

Graph::Edges Graph::edges() const { return {*state_}; }

Value Graph::input(const std::string& name, const Dimensions& shape, DType dtype) {
  return edges().add({.op = Operator::input, .name = name, .shape = shape, .dtype = dtype}, {});
}

Value Graph::constant(const View& array) {
  Node node{.op = Operator::constant};
  static_cast<View&>(node.array) = array;  // borrowed until the graph has copied it
  return edges().add(std::move(node), {});
}

Value Graph::linear(Value x, const Weight& w, std::optional<Value> bias,
                    std::optional<DType> dtype) {
  return edges().add({.op = Operator::linear, .dtype = dtype, .weight = state_->add_weight(w)},
                     {x, bias});
}

Value Graph::conv2d(Value x, const Weight& w, std::optional<Value> bias,
                    const ConvGeometry& geometry, std::optional<DType> dtype) {
  Node node{.op = Operator::conv2d, .dtype = dtype, .weight = state_->add_weight(w)};
  set_geometry(node, geometry);
  return edges().add(std::move(node), {x, bias});
}

Value Graph::max_pool2d(Value x, HeightWidth kernel_size, const ConvGeometry& geometry,
                        bool ceil_mode) {
  Node node{.op = Operator::max_pool2d,
            .kernel_size = {kernel_size.height, kernel_size.width},
            .ceil_mode = ceil_mode};
  set_geometry(node, geometry);
  return edges().add(std::move(node), {x});
}

Value Graph::global_average_pool(Value x) {
  return edges().add({.op = Operator::global_average_pool}, {x});
}

Value Graph::add(Value a, Value b) { return edges().add({.op = Operator::add}, {a, b}); }
Value Graph::sub(Value a, Value b) { return edges().add({.op = Operator::sub}, {a, b}); }
Value Graph::mul(Value a, Value b) { return edges().add({.op = Operator::mul}, {a, b}); }
Value Graph::div(Value a, Value b) { return edges().add({.op = Operator::div}, {a, b}); }
Value Graph::minimum(Value a, Value b) { return edges().add({.op = Operator::minimum}, {a, b}); }
Value Graph::maximum(Value a, Value b) { return edges().add({.op = Operator::maximum}, {a, b}); }

Value Graph::activate(Value x, Activation activation) {
  return edges().add({.op = Operator::activate, .activation = activation}, {x});
}

Value Graph::leaky_relu(Value x, float negative_slope) {
  return edges().add({.op = Operator::leaky_relu, .number = negative_slope}, {x});
}

Value Graph::clamp(Value x, float min, float max) {
  return edges().add({.op = Operator::clamp, .low = min, .high = max}, {x});
}

Value Graph::convert(Value x, DType dtype) {
  return edges().add({.op = Operator::convert, .dtype = dtype}, {x});
}

Value Graph::quantize(Value x, Value scale, Value zero_point, DType dtype) {
  return edges().add({.op = Operator::quantize, .dtype = dtype}, {x, scale, zero_point});
}

Value Graph::quantize_dynamic(Value x, const std::vector<int>& axes, DType dtype, bool symmetric) {
  return edges().add(
      {.op = Operator::quantize_dynamic, .dtype = dtype, .axes = axes, .symmetric = symmetric},
      {x});
}

Value Graph::quantized(Value values, Value scale, Value zero_point) {
  return edges().add({.op = Operator::quantized}, {values, scale, zero_point});
}

Value Graph::dequantize(Value q, DType dtype) {
  check_dtype("q", state_->definition().at(edges().id(q)).dtype, byte_types);
  return convert(q, dtype);
}

Value Graph::scale_of(Value q) const { return edges().part(q, &graph::ValueFacts::scale, 1); }

Value Graph::zero_point_of(Value q) const {
  return edges().part(q, &graph::ValueFacts::zero_point, 0);
}

Value Graph::layer_norm(Value x, const NormOptions& options) {
  return edges().add({.op = Operator::layer_norm, .number = options.eps},
                     {x, options.weight, options.bias, options.scale, options.shift});
}

Value Graph::rms_norm(Value x, const NormOptions& options) {
  return edges().add({.op = Operator::rms_norm, .number = options.eps},
                     {x, options.weight, options.bias, options.scale, options.shift});
}

Value Graph::softmax(Value x, int axis) {
  return edges().add({.op = Operator::softmax, .axis = axis}, {x});
}

Value Graph::reshape(Value x, const Dimensions& shape) {
  return edges().add({.op = Operator::reshape, .shape = shape}, {x});
}

Value Graph::slice(Value x, int axis, int64_t begin, int64_t end) {
  return edges().add({.op = Operator::slice, .axis = axis, .begin = begin, .end = end}, {x});
}

Graph::Kept Graph::nms(const BoxValues& values, const NmsOptions& options,
                       std::optional<int64_t> max_out) {
  if (values.anchors || values.objectness || values.image_sizes) {
    fail("values has anchors, objectness or image_sizes; expected those only for detect");
  }
  const Value first = edges().add({.op = Operator::nms, .nms = options, .max_out = max_out},
                                  {values.boxes, values.scores, values.classes, values.counts});
  return {first, edges().after(first, 1)};
}

Graph::Kept Graph::onnx_nms(Value boxes, Value scores, const OnnxNmsOptions& options) {
  const Value first = edges().add({.op = Operator::onnx_nms, .onnx_nms = options}, {boxes, scores});
  return {first, edges().after(first, 1)};
}

Graph::Detections Graph::detect(const BoxValues& values, const DetectOptions& options,
                                int64_t max_out) {
  if (values.classes) fail("values has classes; expected them only for nms");
  Node node{.op = Operator::detect,
            .detect = options,
            .levels = {options.levels.begin(), options.levels.end()},
            .max_out = max_out};
  node.detect.levels = {};
  const Value first =
      edges().add(std::move(node), {values.boxes, values.scores, values.anchors, values.objectness,
                                    values.counts, values.image_sizes});
  const auto result = [&](int index) { return edges().after(first, index); };
  return {first, result(1), result(2), result(3), result(4)};
}

Value Graph::label(Value value, const std::string& text) {
  state_->set_label(edges().id(value), text);
  return value;
}

void Graph::set_outputs(const std::vector<Output>& outputs) {
  std::vector<graph::Output> ids;
  ids.reserve(outputs.size());
  for (const auto& [name, value] : outputs) ids.push_back({name, edges().id(value)});
  state_->finish(ids);
}

Device Graph::device() const { return state_->definition().device(); }
std::span<const Graph::Port> Graph::inputs() const { return state_->input_ports(); }
std::span<const Graph::Port> Graph::outputs() const { return state_->output_ports(); }

std::vector<Shape> Graph::output_shapes(std::span<const View> inputs) const {
  State::Lease runner(*state_, true);
  runner->bind(inputs);
  std::vector<Shape> shapes(outputs().size());
  for (size_t index = 0; index < shapes.size(); ++index) {
    shapes[index] = runner->output(index).shape;
  }
  return shapes;
}

size_t Graph::workspace(std::span<const View> inputs, bool fuse) const {
  State::Lease runner(*state_, fuse);
  runner->bind(inputs);
  return runner->most_workspace_bytes();
}

std::string Graph::explain(std::span<const View> inputs, bool fuse) const {
  std::vector<std::string> plans;
  if (!inputs.empty()) {
    State::Lease runner(*state_, fuse);
    runner->bind(inputs);
    plans = runner->plans();
  }
  return describe(state_->definition(), state_->schedule(fuse), plans);
}

void Graph::run(const Context& context, std::span<const View> inputs, std::span<const View> outputs,
                bool fuse) const {
  State::Lease runner(*state_, fuse);
  runner->bind(inputs);
  check_workspace(context.workspace, runner->prepare(outputs, context));
  runner->launch(context);
}

}  // namespace sievelet

// A graph's nodes as plain data: what a file holds, and what the builder checks.
#pragma once

#include <array>
#include <string_view>

#include "sievelet/graph.hpp"

namespace sievelet::graph {

using Dimension = Graph::Dimension;
using Dimensions = Graph::Dimensions;

/// Results are numbered from 0 in the order of their nodes.
using ValueId = int;
inline constexpr ValueId none = -1;

/// Each with its inputs, where `?` marks one that may be `none`; then the fields of `Node` that it
/// reads; then its results, where there are several.
enum class Operator : std::uint8_t {
  input,       ///< () name, shape, dtype
  constant,    ///< () array
  number,      ///< () number
  linear,      ///< (x, bias?) weight, dtype
  add,         ///< (a, b)
  sub,         ///< (a, b)
  mul,         ///< (a, b)
  div,         ///< (a, b)
  minimum,     ///< (a, b)
  maximum,     ///< (a, b)
  activate,    ///< (x) activation
  leaky_relu,  ///< (x) number
  clamp,       ///< (x) low, high
  lookup,      ///< (x, table) low: `table[clamp(round(x) - low, 0, 255)]`, for a constant table
  convert,     ///< (x) dtype; also dequantizes
  quantize,    ///< (x, scale, zero_point) dtype
  quantize_dynamic,     ///< (x) axes, dtype, symmetric -> values, scale, zero_point
  quantized,            ///< (values, scale, zero_point)
  softmax,              ///< (x) axis
  reshape,              ///< (x) shape
  slice,                ///< (x) axis, begin, end
  layer_norm,           ///< (x, weight?, bias?, scale?, shift?) number, which is eps
  rms_norm,             ///< the same
  conv2d,               ///< (x, bias?) weight, dtype, stride, padding, dilation
  max_pool2d,           ///< (x) kernel_size, stride, padding, dilation, ceil_mode
  global_average_pool,  ///< (x)
  nms,                  ///< (boxes, scores, classes?, counts?) nms, max_out -> indices, count
  onnx_nms,             ///< (boxes, scores) onnx_nms -> indices, count
  /// (boxes, scores, anchors?, objectness?, counts?, image_sizes?) detect, levels, max_out
  /// -> boxes, scores, classes, indices, count
  detect,
};

std::string_view name_of(Operator op);
Operator operator_named(std::string_view name);

struct Node {
  Operator op = Operator::input;
  std::vector<ValueId> inputs = {};
  std::string label = {};

  std::string name = {};
  Dimensions shape = {};
  std::optional<DType> dtype = {};  ///< only a product may leave it out
  Array array = {};                 ///< on any device; the graph's copy is on its own
  double number = 0;
  int weight = -1;  ///< from `Definition::add_weight`
  Activation activation = Activation::relu;
  float low = 0;
  float high = 0;
  std::vector<int> axes = {};
  bool symmetric = true;
  int axis = -1;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  // Along the height, then the width.
  std::array<std::int64_t, 2> kernel_size = {1, 1};
  std::array<std::int64_t, 2> stride = {1, 1};
  std::array<std::int64_t, 4> padding = {};  ///< above, left, below and right
  std::array<std::int64_t, 2> dilation = {1, 1};
  bool ceil_mode = false;

  // The options hold no arrays and no levels.
  NmsOptions nms = {};
  OnnxNmsOptions onnx_nms = {};
  DetectOptions detect = {};
  std::vector<std::int64_t> levels = {};
  std::optional<std::int64_t> max_out = {};
};

/// From `add` to `quantize`: what an epilogue can do.
constexpr bool is_step(Operator op) { return op >= Operator::add && op <= Operator::quantize; }
constexpr bool is_binary(Operator op) { return op >= Operator::add && op <= Operator::maximum; }
constexpr bool is_product(Operator op) { return op == Operator::linear || op == Operator::conv2d; }
constexpr bool is_pool(Operator op) {
  return op == Operator::max_pool2d || op == Operator::global_average_pool;
}
constexpr bool makes_images(Operator op) { return op == Operator::conv2d || is_pool(op); }
constexpr bool is_norm(Operator op) {
  return op == Operator::layer_norm || op == Operator::rms_norm;
}
/// Of a norm's inputs.
inline constexpr std::array norm_inputs = {"x", "weight", "bias", "scale", "shift"};
/// Other names for the elements of the first input.
constexpr bool is_view(Operator op) {
  return op == Operator::quantized || op == Operator::reshape || op == Operator::slice;
}

/// A value that leaves the graph.
struct Output {
  std::string name;
  ValueId value;
};

}  // namespace sievelet::graph

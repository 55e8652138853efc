// Checking a new node, and working out the types and shapes of its results.
#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "formats/quoting.hpp"
#include "graph/boxes.hpp"
#include "graph/definition.hpp"
#include "graph/dimensions.hpp"
#include "graph/images.hpp"
#include "ops/rowwise.hpp"

namespace sievelet::graph {
namespace {

size_t input_count(Operator op) {
  switch (op) {
    case Operator::input:
    case Operator::constant:
    case Operator::number: return 0;
    case Operator::linear:
    case Operator::conv2d:
    case Operator::lookup:
    case Operator::onnx_nms: return 2;
    case Operator::quantize:
    case Operator::quantized: return 3;
    case Operator::nms: return 4;
    case Operator::layer_norm:
    case Operator::rms_norm: return norm_inputs.size();
    case Operator::detect: return 6;
    default: return is_binary(op) ? 2 : 1;
  }
}

void check_dimensions(const Dimensions& shape) {
  for (const Dimension& axis : shape) {
    if (axis.extent < -1 || (is_fixed(axis) && !axis.symbol.empty())) {
      fail("shape holds ", axis.extent, "; expected an extent, a symbol or -1");
    }
  }
  (void)assuming(shape, 1).elements();
}

void check_may_broadcast_to(const char* name, const Dimensions& shape, const Dimensions& target) {
  const auto together = broadcast(target, shape);
  bool fits = together && together->size() == target.size();
  for (size_t axis = 0; fits && axis < target.size(); ++axis) {
    fits = target[axis].extent != 1 || (*together)[axis].extent <= 1;
  }
  if (!fits) {
    fail(name, " has shape ", describe(shape), "; expected one that broadcasts to ",
         describe(target));
  }
}

class Inference {
 public:
  Inference(const Definition& definition, const Node& node)
      : definition_(definition), node_(node) {}

  [[nodiscard]] std::vector<ValueFacts> results() const {
    switch (node_.op) {
      case Operator::input:
        check_dimensions(node_.shape);
        return {{.dtype = given_dtype(), .shape = node_.shape}};
      case Operator::constant:
        if (node_.array.data == nullptr && node_.array.shape.elements() > 0) {
          fail("the array has a null pointer; expected memory for ", node_.array.shape);
        }
        return {{.dtype = node_.array.dtype, .shape = dimensions_of(node_.array.shape)}};
      case Operator::number: return {{.number = node_.number}};
      case Operator::linear: return {linear()};
      case Operator::conv2d: return {conv2d()};
      case Operator::max_pool2d: return {max_pool2d()};
      case Operator::global_average_pool: return {global_average_pool()};
      case Operator::lookup: return {lookup()};
      case Operator::convert:
        return {{.dtype = dtype_among(float_types), .shape = x(operand_types).shape}};
      case Operator::quantize: return {with_grid(x(operand_types), dtype_among(byte_types))};
      case Operator::quantized: return {with_grid(x(byte_types), x(byte_types).dtype)};
      case Operator::quantize_dynamic: return quantize_dynamic();
      case Operator::softmax: checked_axis(x(float_types), node_.axis); return {x(float_types)};
      case Operator::layer_norm:
      case Operator::rms_norm: return {norm()};
      case Operator::reshape: return {reshape()};
      case Operator::slice: return {slice()};
      case Operator::nms:
      case Operator::onnx_nms:
      case Operator::detect: return box_results(definition_, node_);
      default: return {is_binary(node_.op) ? binary() : unary()};
    }
  }

 private:
  [[nodiscard]] const ValueFacts& input(int index) const {
    return definition_.at(node_.inputs[index]);
  }

  [[nodiscard]] const ValueFacts& array(const char* name, int index) const {
    if (input(index).number) fail_type(name, " is a number; expected an array");
    return input(index);
  }

  [[nodiscard]] const ValueFacts& x(DTypes allowed) const {
    check_dtype("x", array("x", 0).dtype, allowed);
    return input(0);
  }

  [[nodiscard]] DType given_dtype() const {
    if (!node_.dtype) fail_type("dtype is missing; expected the type of the result");
    return *node_.dtype;
  }

  [[nodiscard]] DType dtype_among(DTypes allowed) const {
    check_dtype("dtype", given_dtype(), allowed);
    return given_dtype();
  }

  static DType float_type_of(const ValueFacts& value) {
    return is_byte(value.dtype) ? DType::float32 : value.dtype;
  }

  static int checked_axis(const ValueFacts& value, int axis) {
    const auto rank = static_cast<int>(value.shape.size());
    if (axis < -rank || axis >= rank) {
      fail("axis is ", axis, "; expected an axis of shape ", describe(value.shape));
    }
    return axis < 0 ? axis + rank : axis;
  }

  static bool may_be(const Dimension& axis, int64_t extent) {
    return !is_fixed(axis) || axis.extent == extent;
  }

  [[nodiscard]] const Weight& weight(int rank) const {
    if (node_.weight < 0 || node_.weight >= std::ssize(definition_.weights())) {
      fail("weight is ", node_.weight, "; expected one of the graph's ",
           definition_.weights().size());
    }
    const Weight& w = definition_.weights()[node_.weight];
    if (w.shape().rank() != rank) {
      fail("w has shape ", w.shape(), "; expected ", rank == 2 ? "[N, K]" : "[N, C, R, S]");
    }
    return w;
  }

  void check_bias(const Weight& w) const {
    if (node_.inputs[1] == none) return;
    const ValueFacts& bias = array("bias", 1);
    check_dtype("bias", bias.dtype, float_types);
    if (bias.shape.size() != 1 || !may_be(bias.shape[0], w.shape()[0])) {
      fail("bias has shape ", describe(bias.shape), "; expected ", Shape{w.shape()[0]});
    }
  }

  [[nodiscard]] ValueFacts linear() const {
    const Weight& w = weight(2);
    const ValueFacts& tokens = x(is_byte(w.dtype()) ? operand_types : DTypes{w.dtype()});
    if (w.rotation() != 0) check_dtype("x, for a w with a rotation,", tokens.dtype, float_types);
    if (tokens.shape.empty() || !may_be(tokens.shape.back(), w.shape()[1])) {
      fail("x has shape ", describe(tokens.shape), "; expected [..., ", w.shape()[1],
           "] for w of shape ", w.shape());
    }
    for (const ValueId part : {tokens.scale, tokens.zero_point}) {
      if (part == none) continue;
      if (const Dimensions& grid = definition_[part].shape;
          !grid.empty() && grid.back().extent > 1) {
        fail("x has a scale or zero_point of shape ", describe(grid), ", which varies along K; ",
             "expected one for the whole, or one for each token");
      }
    }
    check_bias(w);
    return {.dtype = node_.dtype ? dtype_among(float_types) : float_type_of(tokens),
            .shape = followed_by(without_last(tokens.shape, 1), {w.shape()[0]})};
  }

  /// The first input, whose scale and zero point are the same along its last `uniform` axes.
  [[nodiscard]] const ValueFacts& images(size_t uniform, const char* expected) const {
    const ValueFacts& source = x(operand_types);
    if (source.shape.size() != 4) {
      fail("x has shape ", describe(source.shape), "; expected [B, C, H, W]");
    }
    for (const ValueId part : {source.scale, source.zero_point}) {
      if (part == none) continue;
      const std::span<const Dimension> grid = definition_[part].shape;
      if (!std::ranges::all_of(grid.last(std::min(uniform, grid.size())),
                               [](const Dimension& axis) { return axis.extent == 1; })) {
        fail("x has a scale or zero_point of shape ", describe(definition_[part].shape),
             "; expected one for the whole, or one for each ", expected);
      }
    }
    return source;
  }

  [[nodiscard]] ValueFacts conv2d() const {
    const Weight& w = weight(4);
    const ValueFacts& source = images(3, "image");
    if (!may_be(source.shape[1], w.shape()[1])) {
      fail("x has shape ", describe(source.shape), "; expected [B, ", w.shape()[1],
           ", H, W] for w of shape ", w.shape());
    }
    check_bias(w);
    DType dtype = float_type_of(source);
    if (node_.dtype == DType::int32 && is_byte(source.dtype) && node_.inputs[1] == none) {
      dtype = DType::int32;
    } else if (node_.dtype) {
      dtype = dtype_among(float_types);
    }
    return {.dtype = dtype, .shape = image_dimensions(definition_, node_)};
  }

  [[nodiscard]] ValueFacts max_pool2d() const {
    ValueFacts result = images(2, "image or channel");
    result.shape = image_dimensions(definition_, node_);
    return result;
  }

  [[nodiscard]] ValueFacts global_average_pool() const {
    return {.dtype = float_type_of(images(2, "image or channel")),
            .shape = image_dimensions(definition_, node_)};
  }

  [[nodiscard]] ValueFacts unary() const {
    if (node_.op == Operator::clamp) (void)Epilogue().clamp(node_.low, node_.high);
    if (node_.activation > Activation::gelu_tanh) {
      fail("activation is number ", static_cast<int>(node_.activation), "; expected a known one");
    }
    return {.dtype = float_type_of(x(operand_types)), .shape = input(0).shape};
  }

  [[nodiscard]] ValueFacts lookup() const {
    const Node& table = definition_.nodes()[input(1).node];
    if (table.op != Operator::constant) fail("table is no constant; expected one");
    check_dtype("table", table.array.dtype, {DType::float32});
    check_shape("table", table.array.shape, {256});
    if (!(std::abs(node_.low) <= 256) || node_.low != std::floor(node_.low)) {
      fail("the table starts at ", node_.low, "; expected a whole number from -256 to 256");
    }
    return {.shape = x(operand_types).shape};
  }

  [[nodiscard]] ValueFacts binary() const {
    const ValueFacts& a = input(0);
    const ValueFacts& b = input(1);
    if (a.number && b.number) fail_type("a and b are both numbers; expected an array");
    check_dtype("a", a.dtype, operand_types);
    check_dtype("b", b.dtype, operand_types);
    const auto shape = broadcast(a.shape, b.shape);
    if (!shape) {
      fail("a has shape ", describe(a.shape), " and b ", describe(b.shape),
           "; expected shapes that broadcast");
    }
    const auto has_say = [](const ValueFacts& one) { return !one.number && !is_byte(one.dtype); };
    const bool differ = has_say(a) && has_say(b) && a.dtype != b.dtype;
    return {.dtype = differ ? DType::float32 : float_type_of(has_say(a) ? a : b), .shape = *shape};
  }

  [[nodiscard]] ValueFacts with_grid(const ValueFacts& values, DType dtype) const {
    const auto parameter = [&](const char* name, const ValueFacts& part) {
      if (part.number) return Parameter(*part.number);
      check_may_broadcast_to(name, part.shape, values.shape);
      return Parameter(View(nullptr, part.dtype, {}));
    };
    check_grid("the result", parameter("scale", input(1)), parameter("zero_point", input(2)), dtype,
               Device::cpu());
    return {.dtype = dtype,
            .shape = values.shape,
            .scale = node_.inputs[1],
            .zero_point = node_.inputs[2]};
  }

  [[nodiscard]] std::vector<ValueFacts> quantize_dynamic() const {
    const ValueFacts& floats = x(float_types);
    const DType dtype = dtype_among(byte_types);
    Dimensions groups(node_.axes.empty() ? 0 : floats.shape.size(), Dimension(1));
    for (const int given : node_.axes) {
      const int axis = checked_axis(floats, given);
      groups[axis] = floats.shape[axis];
    }
    const auto first = static_cast<ValueId>(definition_.values().size());
    return {{.dtype = dtype, .shape = floats.shape, .scale = first + 1, .zero_point = first + 2},
            {.shape = groups},
            node_.symmetric ? ValueFacts{.number = lowest_of(dtype) + 128}
                            : ValueFacts{.dtype = dtype, .shape = groups}};
  }

  [[nodiscard]] ValueFacts norm() const {
    const ValueFacts& rows = x(float_types);
    if (rows.shape.empty()) fail("x has shape []; expected [..., K]");
    check_eps(node_.number);
    for (int index = 1; index < std::ssize(norm_inputs); ++index) {
      if (node_.inputs[index] == none) continue;
      const char* name = norm_inputs.at(index);
      check_dtype(name, array(name, index).dtype, float_types);
      check_may_broadcast_to(name, input(index).shape, rows.shape);
    }
    return rows;
  }

  /// The first input, whose grid must suit any other shape.
  [[nodiscard]] ValueFacts rearranged() const {
    const ValueFacts& source = array("x", 0);
    for (const ValueId part : {source.scale, source.zero_point}) {
      if (part != none && !definition_[part].shape.empty()) {
        fail("x has a scale or zero_point of shape ", describe(definition_[part].shape),
             "; expected one for the whole, or floats");
      }
    }
    return source;
  }

  [[nodiscard]] ValueFacts reshape() const {
    ValueFacts result = rearranged();
    check_dimensions(node_.shape);
    if (std::ranges::count_if(node_.shape, is_unknown) > 1) {
      fail("shape is ", describe(node_.shape), "; expected at most one axis left open");
    }
    for (const Dimension& axis : node_.shape) {
      if (!axis.symbol.empty() && definition_.binding_of(axis.symbol) == nullptr) {
        fail("shape holds ", in_quotes(axis.symbol), "; expected a symbol of an input");
      }
    }
    const auto shape = reshaped(result.shape, node_.shape);
    if (!shape) {
      fail("shape is ", describe(node_.shape), "; expected one with as many elements as ",
           describe(result.shape));
    }
    result.shape = *shape;
    return result;
  }

  [[nodiscard]] ValueFacts slice() const {
    ValueFacts result = rearranged();
    Dimension& axis = result.shape[checked_axis(result, node_.axis)];
    if (node_.begin < 0 || node_.end < node_.begin || (is_fixed(axis) && node_.end > axis.extent)) {
      fail("begin is ", node_.begin, " and end ", node_.end, "; expected a range within axis ",
           node_.axis, " of ", describe(result.shape));
    }
    axis = node_.end - node_.begin;
    return result;
  }

  const Definition& definition_;
  const Node& node_;
};

}  // namespace

std::vector<ValueFacts> results_of(const Definition& definition, const Node& node) {
  if (node.inputs.size() != input_count(node.op)) {
    fail("there are ", node.inputs.size(), " inputs; expected ", input_count(node.op));
  }
  std::vector<ValueFacts> results = Inference(definition, node).results();
  for (const ValueFacts& result : results) check_dimensions(result.shape);
  return results;
}

}  // namespace sievelet::graph

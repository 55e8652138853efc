// A row kernel stays at the place of its norm or activation. What it takes over from later kernels
// reads nothing else, and a sum that it takes over from an earlier one has no reader in between.
#include "graph/rows.hpp"

#include <algorithm>

#include "core/views.hpp"
#include "graph/dimensions.hpp"
#include "graph/uses.hpp"
#include "ops/weight.hpp"

namespace sievelet::graph {
namespace {

class RowFusion {
 public:
  RowFusion(Definition& definition, std::span<const ValueId> outputs, std::vector<Kernel>& kernels)
      : definition_(definition), kernels_(kernels), uses_(definition, outputs, kernels) {}

  void run() {
    for (Kernel& kernel : kernels_) {
      if (kernel.rows) {
        take_sum(kernel);
        take_quantizing(kernel, *kernel.rows);
      } else if (const auto rows = as_activation(kernel)) {
        take_quantizing(kernel, *rows);
      }
    }
    Uses::drop_joined(kernels_);
  }

 private:
  /// Whether a pass reads only float arrays of its result's type, as the fast row kernel does.
  [[nodiscard]] bool has_one_type(const Kernel& pass) const {
    bool agree = true;
    for_each_read(definition_, pass, [&](ValueId value) {
      agree &=
          !definition_[value].number && definition_[value].dtype == definition_[pass.result].dtype;
    });
    return agree;
  }

  [[nodiscard]] std::optional<Rows> as_activation(const Kernel& pass) const {
    const bool gates = uses_.runs(&pass, {Operator::activate, Operator::mul});
    if (!(gates || uses_.runs(&pass, {Operator::activate})) || !has_one_type(pass))
      return std::nullopt;
    return Rows{
        .node = pass.nodes[0], .floats = pass.result, .up = gates ? pass.operands[1].values : none};
  }

  void take_sum(Kernel& norm) {
    const ValueId sum = norm.x.values;
    Kernel* pass = uses_.maker(sum);
    const std::vector<Kernel*>& readers = uses_.readers(sum);
    if (!uses_.runs(pass, {Operator::add}) || !has_one_type(*pass) || readers[0] != &norm ||
        std::ranges::count(readers, &norm) > 1) {
      return;
    }
    Rows& rows = norm.rows.value();
    rows.residual = pass->operands[0].values;
    if (readers.size() > 1) norm.stored.push_back(rows.sum = sum);
    norm.x = pass->x;
    norm.nodes.insert(norm.nodes.begin(), pass->nodes[0]);
    pass->nodes.clear();
  }

  [[nodiscard]] bool quantizes_tokens(const Node& node, bool follows_norm) const {
    const Dimensions& shape = definition_[node.inputs[0]].shape;
    if (node.dtype != DType::int8 || !node.symmetric || shape.empty()) return false;
    const auto rank = static_cast<int>(shape.size());
    const auto is_listed = [&](int axis) {
      return std::ranges::any_of(node.axes, [&](int one) { return (one + rank) % rank == axis; });
    };
    for (int axis = 0; axis < rank - 1; ++axis) {
      if (!is_listed(axis) && shape[axis].extent != 1) return false;
    }
    return !is_listed(rank - 1) && (follows_norm || fills_row_kernel(shape.back().extent));
  }

  /// Whether `reader` does nothing but quantize, in a way that the row kernel has.
  [[nodiscard]] bool is_quantizer(const Kernel& reader, const Rows& rows) const {
    const Node& node = definition_.nodes()[reader.nodes[0]];
    const bool follows_norm = is_norm(definition_.nodes()[rows.node].op);
    if (uses_.runs(&reader, {Operator::quantize_dynamic}))
      return quantizes_tokens(node, follows_norm);
    return follows_norm && uses_.quantizes_by_numbers(&reader);
  }

  /// Whether `reader` would start with a pass that quantizes each token, and is no better at it.
  [[nodiscard]] bool is_int8_layer(const Kernel& reader) const {
    if (definition_.nodes()[reader.nodes[0]].op != Operator::linear) return false;
    const Weight& w = reader.weight.value();
    return is_byte(w.dtype()) &&
           (!w.packed().prefers_feature_major() || transposes_rows_fast(w.shape()[1]));
  }

  static bool reads_like(const Weight& w, const Rows& rows) {
    return rows.quantizes_for_products && rows.rotation == w.rotation() &&
           rows.feature_major == w.packed().prefers_feature_major();
  }

  Parts add_temporaries(const Rows& rows) {
    const Dimensions shape = definition_[rows.floats].shape;
    const ValueId scale = definition_.add_temporary(
        {.node = rows.node, .shape = followed_by(without_last(shape, 1), {1})});
    return {definition_.add_temporary({.node = rows.node, .dtype = DType::int8, .shape = shape}),
            scale};
  }

  /// The first reader that quantizes decides how. Layers that read alike share the bytes.
  void take_quantizing(Kernel& kernel, Rows rows) {
    bool keeps_floats = false;
    for (Kernel* reader : uses_.readers(rows.floats)) {
      const bool is_first = rows.quantized.values == none;
      const bool reads_as_x =
          reader != nullptr && !reader->nodes.empty() && reader->x.values == rows.floats;
      if (reads_as_x && is_first && is_quantizer(*reader, rows)) {
        rows.quantized = parts_of(definition_, reader->result);
        kernel.result = reader->result;
        kernel.stored.insert(kernel.stored.end(), reader->stored.begin(), reader->stored.end());
        kernel.nodes.push_back(reader->nodes[0]);
        reader->nodes.clear();
      } else if (reads_as_x && is_int8_layer(*reader) &&
                 (is_first || reads_like(*reader->weight, rows))) {
        if (is_first) {
          rows.quantized = add_temporaries(rows);
          rows.rotation = reader->weight->rotation();
          rows.feature_major = reader->weight->packed().prefers_feature_major();
          rows.quantizes_for_products = true;
          kernel.stored.insert(kernel.stored.end(), {rows.quantized.values, rows.quantized.scale});
        }
        reader->x = rows.quantized;
        kernel.notes.push_back("quantizes each token for " +
                               definition_.describe(reader->nodes[0]));
      } else {
        keeps_floats = true;
      }
    }
    if (rows.quantized.values == none) return;
    if (!keeps_floats) std::erase(kernel.stored, rows.floats);
    kernel.rows = rows;
  }

  Definition& definition_;
  std::vector<Kernel>& kernels_;
  const Uses uses_;
};

}  // namespace

void fuse_rows(Definition& definition, std::span<const ValueId> outputs,
               std::vector<Kernel>& kernels) {
  RowFusion(definition, outputs, kernels).run();
}

void settle_temporaries(const Rows& rows, std::span<View> views) {
  const Shape& shape = views[rows.quantized.values].shape = views[rows.floats].shape;
  views[rows.quantized.scale].shape = appended(leading(shape, -1), {1});
}

RowwiseCall row_call(const Definition& definition, const Kernel& kernel,
                     std::span<const View> views) {
  const Rows& rows = kernel.rows.value();
  const Node& node = definition.nodes()[rows.node];
  const auto optional = [&](ValueId value) {
    return value == none ? std::nullopt : std::optional(views[value]);
  };
  RowwiseCall call{.x = broadcast_to(views[kernel.x.values], views[rows.floats].shape),
                   .residual = optional(rows.residual),
                   .up = optional(rows.up),
                   .sum_out = optional(rows.sum)};
  if (std::ranges::count(kernel.stored, rows.floats) > 0) call.out = views[rows.floats];
  if (is_norm(node.op)) {
    call.norm = node.op == Operator::rms_norm ? Norm::rms : Norm::layer;
    call.eps = node.number;
    call.weight = optional(node.inputs[1]);
    call.bias = optional(node.inputs[2]);
    call.scale = optional(node.inputs[3]);
    call.shift = optional(node.inputs[4]);
  } else {
    call.activation = node.activation;
  }
  if (const auto [values, scale, zero_point] = rows.quantized; values != none) {
    const std::optional<double>& number = definition[scale].number;
    call.is_dynamic = !number;
    call.quantized = {views[values], number ? Parameter(*number) : views[scale],
                      number ? definition[zero_point].number.value() : 0, rows.rotation};
  }
  return call;
}

}  // namespace sievelet::graph

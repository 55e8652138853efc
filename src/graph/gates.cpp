#include "graph/gates.hpp"

#include "core/views.hpp"
#include "ops/weight.hpp"
#include "weights/format.hpp"

namespace sievelet::graph {
namespace {

Operand by_row(const Weight::Values& weight, int rotation) {
  if (!is_byte(weight.values.dtype)) return View(weight.values);
  return Quantized{weight.values, with_new_axis(weight.scale, 1),
                   with_new_axis(weight.zero_point, 1), rotation};
}

/// One projection of a dense gated weight, over the same buffer.
Weight half_of(const Weight& both, bool gate) {
  Weight::Packed half = both.packed();
  half.layout = weights::slice(half.layout, gate ? half.gate_row() : 0, half.rows);
  half.has_gate = false;
  return Weight(std::make_shared<const Weight::Packed>(half));
}

}  // namespace

std::optional<std::string> GatedWeights::refusal(int up, int gate) const {
  if (pairs_.contains({up, gate})) return std::nullopt;
  const Weight& a = definition_.weights()[up];
  const Weight& b = definition_.weights()[gate];
  if (!a.packed().layout.is_dense() || !b.packed().layout.is_dense()) {
    return "only dense int8 and 2:4 weights share a kernel";
  }
  if (a.shape() != b.shape() || a.dtype() != b.dtype() || a.pattern() != b.pattern()) {
    return "the weights differ in shape, type or pattern";
  }
  if (a.rotation() != b.rotation()) return "the weights differ in their rotation";
  if (up == gate || taken_.contains(up) || taken_.contains(gate)) {
    return "a weight would be stored twice";
  }
  return std::nullopt;
}

const Weight& GatedWeights::joined(int up, int gate) {
  if (const auto known = pairs_.find({up, gate}); known != pairs_.end()) return known->second;
  const Weight::Values up_values = definition_.weights()[up].to_dense();
  const Weight::Values gate_values = definition_.weights()[gate].to_dense();
  const int rotation = definition_.weights()[up].rotation();
  const Weight both =
      pack(by_row(up_values, rotation), {.vector = dense_vector,
                                         .gate = by_row(gate_values, rotation),
                                         .device = definition_.device(),
                                         .pattern = definition_.weights()[up].pattern()});
  definition_.replace_weight(up, half_of(both, false));
  definition_.replace_weight(gate, half_of(both, true));
  taken_.insert({up, gate});
  return pairs_.emplace(std::pair{up, gate}, both).first->second;
}

}  // namespace sievelet::graph

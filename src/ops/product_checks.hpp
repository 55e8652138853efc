// What products and convolutions check of their bias, their epilogue and their result.
#pragma once

#include "ops/weight.hpp"
#include "sievelet/context.hpp"
#include "sievelet/epilogue.hpp"

namespace sievelet {

/// Calls `visit` with each array that broadcasts against the result.
template <class Visit>
void for_each_array(const Epilogue& epilogue, Visit visit) {
  for (const Epilogue::Step& step : epilogue.steps()) {
    if (step.kind == Epilogue::Step::Kind::gate) continue;
    const Operand& operand = step.operand;
    for (const Parameter* parameter : {&operand.values, &operand.scale, &operand.zero_point}) {
      if (parameter->array) visit(*parameter->array);
    }
  }
}

/// The arguments that both kinds of call have.
struct ProductArguments {
  const Operand& x;
  const Weight::Packed& weight;
  const std::optional<View>& bias;
  const Epilogue& epilogue;

  void check_bias_and_epilogue() const;
  /// The type and shape of `y`, and that it overlaps nothing that it may not.
  void check_result(const Context& context, const View& y, const Shape& shape) const;
  /// What the result is unless the caller asks for something else.
  [[nodiscard]] DType default_dtype() const;
};

}  // namespace sievelet

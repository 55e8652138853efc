#include "sievelet/epilogue.hpp"

#include "core/checks.hpp"

namespace sievelet {

using Kind = Epilogue::Step::Kind;

Epilogue Epilogue::then(const Step& step) const {
  if (steps_.size() == max_steps) {
    fail("epilogue has more than ", max_steps, " steps, which is the limit");
  }
  if (step.kind == Kind::gate && !steps_.empty()) {
    fail("gate is step ", steps_.size() + 1, " of the epilogue; expected it to be the first");
  }
  if (step.kind == Kind::clamp && !(step.low <= step.high)) {
    fail("clamp has min ", step.low, " and max ", step.high, "; expected min <= max");
  }
  if (step.kind == Kind::quantize) check_dtype("the dtype of quantize", step.dtype, byte_types);
  Epilogue longer;
  longer.steps_.reserve(steps_.size() + 1);
  longer.steps_.assign(steps_.begin(), steps_.end());
  longer.steps_.push_back(step);
  return longer;
}

Epilogue Epilogue::add(const Operand& operand) const {
  return then({.kind = Kind::add, .operand = operand});
}

Epilogue Epilogue::sub(const Operand& operand, Side side) const {
  return then({.kind = Kind::sub, .operand = operand, .side = side});
}

Epilogue Epilogue::mul(const Operand& operand) const {
  return then({.kind = Kind::mul, .operand = operand});
}

Epilogue Epilogue::div(const Operand& operand, Side side) const {
  return then({.kind = Kind::div, .operand = operand, .side = side});
}

Epilogue Epilogue::minimum(const Operand& operand) const {
  return then({.kind = Kind::minimum, .operand = operand});
}

Epilogue Epilogue::maximum(const Operand& operand) const {
  return then({.kind = Kind::maximum, .operand = operand});
}

Epilogue Epilogue::activate(Activation activation) const {
  return then({.kind = Kind::activate, .activation = activation});
}

Epilogue Epilogue::leaky_relu(float negative_slope) const {
  return then({.kind = Kind::leaky_relu, .low = negative_slope});
}

Epilogue Epilogue::clamp(float min, float max) const {
  return then({.kind = Kind::clamp, .low = min, .high = max});
}

Epilogue Epilogue::gate(Activation activation, const std::optional<View>& bias) const {
  return then(
      {.kind = Kind::gate, .operand = bias ? Operand(*bias) : Operand(), .activation = activation});
}

Epilogue Epilogue::quantize(const Parameter& scale, const Parameter& zero_point,
                            DType dtype) const {
  Step step{.kind = Kind::quantize, .dtype = dtype};
  step.operand.scale = scale;
  step.operand.zero_point = zero_point;
  return then(step);
}

}  // namespace sievelet

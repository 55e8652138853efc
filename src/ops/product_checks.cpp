#include "ops/product_checks.hpp"

#include "core/checks.hpp"

namespace sievelet {
namespace {

using Kind = Epilogue::Step::Kind;

const Epilogue::Step* last_quantize(const Epilogue& epilogue) {
  const auto steps = epilogue.steps();
  return !steps.empty() && steps.back().kind == Kind::quantize ? &steps.back() : nullptr;
}

void check_bias(const char* name, const std::optional<View>& bias, const Weight::Packed& weight) {
  if (!bias) return;
  check_array(name, *bias, float_types, weight.device);
  check_shape(name, bias->shape, {weight.rows});
}

void check_epilogue(const Epilogue& epilogue, const Weight::Packed& weight) {
  const auto steps = epilogue.steps();
  const bool gates = !steps.empty() && steps[0].kind == Kind::gate;
  if (gates && !weight.has_gate) fail("epilogue has a gate; expected a w packed with one");
  if (!gates && weight.has_gate)
    fail("w was packed with a gate; expected an epilogue that starts with gate");
  for (const Epilogue::Step& step : steps) {
    if (step.kind == Kind::gate) {
      check_bias("the gate's bias", step.operand.values.array, weight);
    } else if (step.kind == Kind::quantize) {
      check_grid("the epilogue's quantize", step.operand.scale, step.operand.zero_point, step.dtype,
                 weight.device);
    } else if (step.operand.values.array) {
      check_operand("an operand of the epilogue", step.operand, operand_types, weight.device);
    }
  }
}

}  // namespace

void ProductArguments::check_bias_and_epilogue() const {
  check_bias("bias", bias, weight);
  check_epilogue(epilogue, weight);
}

DType ProductArguments::default_dtype() const {
  if (const Epilogue::Step* step = last_quantize(epilogue)) return step->dtype;
  return is_byte(x.values.array->dtype) ? DType::float32 : x.values.array->dtype;
}

void ProductArguments::check_result(const Context& context, const View& y,
                                    const Shape& shape) const {
  if (context.device != weight.device) {
    fail("the context is on ", context.device, "; expected ", weight.device, ", as w is");
  }
  if (const Epilogue::Step* step = last_quantize(epilogue)) {
    check_dtype("out, after a last quantize step,", y.dtype, {step->dtype});
  } else if (y.dtype == DType::int32) {
    if (!is_byte(x.values.array->dtype) || bias || !epilogue.steps().empty()) {
      fail_type("out is int32, for the exact sums; expected a quantized x and w with neither bias ",
                "nor epilogue, or a float type");
    }
  } else {
    check_dtype("out, without a last quantize step,", y.dtype, float_types);
  }
  check_output("out", y, {y.dtype}, weight.device, shape);
  for (const Parameter* parameter : {&x.values, &x.scale, &x.zero_point}) {
    if (parameter->array) check_apart("x", *parameter->array, y, false);
  }
  if (bias) check_apart("bias", *bias, y, false);
  if (weight.has_gate) {
    const auto& of_gate = epilogue.steps()[0].operand.values.array;
    if (of_gate) check_apart("the gate's bias", *of_gate, y, false);
  }
  for_each_array(epilogue, [&](const View& operand) {
    check_apart("an operand of the epilogue", operand, y, true);
  });
}

}  // namespace sievelet

// Quantizing, `linear` and `spmm`.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "ops/product_call.hpp"
#include "ops/rowwise.hpp"
#include "plan/kernels.hpp"
#include "products.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::python {
namespace {

using Kind = Epilogue::Step::Kind;

/// `step` is a kind, and the arguments of its method.
Epilogue extended(Call& call, const Epilogue& chain, const nb::tuple& step) {
  const auto operand = [&] { return call.operand("an operand of the epilogue", step[1]); };
  const auto side = [&] {
    return nb::cast<bool>(step[2]) ? Epilogue::Side::left : Epilogue::Side::right;
  };
  switch (nb::cast<Kind>(step[0])) {
    case Kind::add: return chain.add(operand());
    case Kind::sub: return chain.sub(operand(), side());
    case Kind::mul: return chain.mul(operand());
    case Kind::div: return chain.div(operand(), side());
    case Kind::minimum: return chain.minimum(operand());
    case Kind::maximum: return chain.maximum(operand());
    case Kind::activate: return chain.activate(nb::cast<Activation>(step[1]));
    case Kind::leaky_relu: return chain.leaky_relu(nb::cast<float>(step[1]));
    case Kind::clamp: return chain.clamp(nb::cast<float>(step[1]), nb::cast<float>(step[2]));
    case Kind::gate:
      return chain.gate(nb::cast<Activation>(step[1]),
                        call.optional_view("the gate's bias", step[2]));
    default:
      return chain.quantize(call.parameter("scale", step[1]), call.parameter("zero_point", step[2]),
                            dtype_named(nb::cast<std::string_view>(step[3])));
  }
}

ProductOptions options_of(Call& call, nb::handle bias, const nb::tuple& steps, bool transpose_out) {
  return {call.optional_view("bias", bias), epilogue_of(call, steps), transpose_out};
}

/// `streams` is the weight's `StreamUses`, if its memory belongs to a framework.
nb::object multiply(nb::handle framework, bool feature_major, nb::handle x, const Weight& w,
                    nb::handle bias, const nb::tuple& steps, bool transpose_out, nb::handle out,
                    std::optional<std::string_view> out_dtype, nb::handle streams) {
  Call call(framework);
  const Operand activations = call.operand("x", x);
  const ProductOptions options = options_of(call, bias, steps, transpose_out);
  const ProductCall product(activations, w, options, feature_major, call.stream(w.device()));
  const DType dtype = out_dtype ? dtype_named(*out_dtype) : product.default_dtype();
  const Call::Result y = out.is_none() ? call.allocate(w.device(), dtype, product.result_shape())
                                       : Call::Result{nb::borrow(out), call.view("out", out, true)};
  if (out_dtype) check_dtype("out", y.view.dtype, {dtype});
  const Context context = call.context(w.device(), product.workspace_bytes());
  if (!streams.is_none()) call.note_use(streams);
  without_gil([&] { product.run(context, y.view); });
  return y.array;
}

/// Plans a product without running it, and returns the answer of one of `ProductCall`'s methods.
template <auto Method>
auto ask(nb::handle framework, bool feature_major, nb::handle x, const Weight& w, nb::handle bias,
         const nb::tuple& steps, bool transpose_out) {
  Call call(framework);
  const Operand activations = call.operand("x", x);
  const ProductOptions options = options_of(call, bias, steps, transpose_out);
  return (ProductCall(activations, w, options, feature_major, call.stream(w.device())).*Method)();
}

std::vector<std::string_view> kernel_names(int device) {
  std::vector<std::string_view> names;
  for (const Kernel& kernel : kernels()) {
    if (kernel.runs_on(facts_of(device_at(device)))) names.push_back(kernel.name);
  }
  return names;
}

/// A number, or an array's type and rank.
Parameter outlined(nb::handle outline) {
  if (!nb::isinstance<nb::tuple>(outline)) return nb::cast<double>(outline);
  Shape shape;
  for (int axis = nb::cast<int>(outline[1]); axis > 0; --axis) shape.push_back(1);
  return View(nullptr, dtype_named(nb::cast<std::string_view>(outline[0])), shape);
}

/// Why the last of `steps` cannot join the others. Each is a kind, the outlines of its operand's
/// three parts, a type and two bounds.
std::optional<std::string> join_refusal(const nb::list& steps, int rank) {
  Epilogue chain;
  for (const nb::handle given : steps) {
    Epilogue::Step step{.kind = nb::cast<Kind>(given[0]),
                        .dtype = dtype_named(nb::cast<std::string_view>(given[4])),
                        .low = nb::cast<float>(given[5]),
                        .high = nb::cast<float>(given[6])};
    step.operand.values = outlined(given[1]);
    step.operand.scale = outlined(given[2]);
    step.operand.zero_point = outlined(given[3]);
    if (chain.steps().size() + 1 == steps.size()) return chain.refusal(step, rank);
    chain = chain.then(step);
  }
  return std::nullopt;
}

/// `q` is the parts of a `Quantized` to fill in.
void quantize_into(nb::handle framework, nb::handle x, nb::handle q, bool dynamic) {
  Call call(framework);
  const View values = call.view("x", x);
  const Operand result = call.operand("q", q);
  const Context context = call.context(
      values.device, dynamic ? quantize_dynamic_workspace(values, result.rotation) : 0);
  const WithoutGil without_gil;
  (dynamic ? quantize_dynamic : quantize)(
      context, values, {array_of("q", result), result.scale, result.zero_point, result.rotation});
}

nb::object dequantized(nb::handle framework, nb::handle q, std::string_view dtype) {
  Call call(framework);
  const Operand operand = call.operand("q", q);
  const View& values = array_of("q", operand);
  check_dtype("dtype", dtype_named(dtype), float_types);
  const Call::Result y = call.allocate(values.device, dtype_named(dtype), values.shape);
  const Context context = call.context(values.device, 0);
  without_gil([&] {
    dequantize(context, {values, operand.scale, operand.zero_point, operand.rotation}, y.view);
  });
  return y.array;
}

void check_quantized(nb::handle framework, nb::handle q) {
  Call call(framework);
  const Operand operand = call.operand("values", q);
  check_operand("values", operand, byte_types, array_of("values", operand).device);
  check_rotated("values", operand);
}

}  // namespace

Epilogue epilogue_of(Call& call, const nb::tuple& steps) {
  Epilogue chain;
  for (const nb::handle step : steps) chain = extended(call, chain, nb::borrow<nb::tuple>(step));
  return chain;
}

void bind_products(nb::module_& module) {
  nb::enum_<Kind>(module, "Step")
      .value("add", Kind::add)
      .value("sub", Kind::sub)
      .value("mul", Kind::mul)
      .value("div", Kind::div)
      .value("minimum", Kind::minimum)
      .value("maximum", Kind::maximum)
      .value("activate", Kind::activate)
      .value("leaky_relu", Kind::leaky_relu)
      .value("clamp", Kind::clamp)
      .value("gate", Kind::gate)
      .value("quantize", Kind::quantize);
  nb::enum_<Activation>(module, "Activation")
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  module.attr("MAX_STEPS") = Epilogue::max_steps;

  const auto any = nb::arg().none();
  module.def("multiply", multiply, any, any, any, any, any, any, any, any, any,
             nb::arg("streams") = nb::none());
  module.def("explain_product", ask<&ProductCall::explain>, any, any, any, any, any, any, any);
  module.def("candidate_plans", ask<&ProductCall::candidates>, any, any, any, any, any, any, any);
  module.def("planned_size", ask<&ProductCall::planned_size>, any, any, any, any, any, any, any);
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("kernel", [](const Plan& plan) { return plan.kernel->name; })
      .def_prop_ro("description", [](const Plan& plan) { return describe(plan); })
      .def_ro("microseconds", &Plan::microseconds);
  module.def("kernels_of", kernel_names);
  module.def("join_refusal", join_refusal);
  module.def("force_candidate", force_candidate);
  module.def("quantize", quantize_into);
  module.def("dequantize", dequantized);
  module.def("check_quantized", check_quantized);
}

}  // namespace sievelet::python

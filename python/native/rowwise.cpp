// The row kernels, which write to arrays that the caller has made.
#include "ops/rowwise.hpp"

#include <nanobind/stl/optional.h>

#include "arrays.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"

namespace sievelet::python {
namespace {

std::optional<View> optional_output(Call& call, const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(call.view(name, array, true));
}

/// The arguments that say what becomes of the result, which both functions end with.
struct Outputs {
  nb::handle out;
  int rotation;
  nb::handle values;
  nb::handle scales;
  nb::handle parameters;  ///< a static scale and zero point
};

void run(Call& call, RowwiseCall& rows, const Outputs& outputs) {
  rows.out = optional_output(call, "out", outputs.out);
  rows.is_dynamic = !outputs.scales.is_none();
  const bool is_static = !outputs.parameters.is_none();
  if (!outputs.values.is_none()) {
    Quantized& q = rows.quantized.emplace(Quantized{
        .values = call.view("values", outputs.values, true), .rotation = outputs.rotation});
    if (is_byte(q.values.dtype) && rows.is_dynamic == is_static) {
      fail("values comes with ", is_static ? "both scales and" : "neither scales nor",
           " static; expected one of them");
    }
    if (rows.is_dynamic) {
      const View scales = call.view("scales", outputs.scales, true);
      const int rank = scales.shape.rank();
      q.scale = rank < rows.x.shape.rank() ? with_new_axis(scales, rank) : scales;
    } else if (is_static) {
      q.scale = call.parameter("the static scale", outputs.parameters[0]);
      q.zero_point = call.parameter("the static zero_point", outputs.parameters[1]);
    }
  } else if (rows.is_dynamic || is_static || outputs.rotation != 0) {
    fail("scales, static or rotation is given without values; expected an array to quantize into");
  }
  rows.check(rows.x.device);
  const Context context = call.context(rows.x.device, 0);
  without_gil([&] { rows.run(context); });
}

void norm_rows(nb::handle framework, nb::handle x, nb::handle residual, bool rms, double eps,
               nb::handle weight, nb::handle bias, nb::handle scale, nb::handle shift,
               nb::handle sum_out, nb::handle out, int rotation, nb::handle values,
               nb::handle scales, nb::handle parameters) {
  Call call(framework);
  RowwiseCall rows{.x = call.view("x", x),
                   .residual = call.optional_view("residual", residual),
                   .norm = rms ? Norm::rms : Norm::layer,
                   .eps = eps,
                   .weight = call.optional_view("weight", weight),
                   .bias = call.optional_view("bias", bias),
                   .scale = call.optional_view("scale", scale),
                   .shift = call.optional_view("shift", shift),
                   .sum_out = optional_output(call, "sum_out", sum_out)};
  run(call, rows, {out, rotation, values, scales, parameters});
}

void activate_rows(nb::handle framework, nb::handle x, std::optional<Activation> activation,
                   nb::handle up, nb::handle out, int rotation, nb::handle values,
                   nb::handle scales, nb::handle parameters) {
  Call call(framework);
  RowwiseCall rows{
      .x = call.view("x", x), .activation = activation, .up = call.optional_view("up", up)};
  run(call, rows, {out, rotation, values, scales, parameters});
}

}  // namespace

void bind_rowwise(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("norm_rows", norm_rows, any, any, any, any, any, any, any, any, any, any, any, any,
             any, any, any);
  module.def("activate_rows", activate_rows, any, any, any, any, any, any, any, any, any);
}

}  // namespace sievelet::python

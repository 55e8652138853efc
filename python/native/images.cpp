// `conv2d`, quantizing images, and pooling.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "ops/conv_call.hpp"
#include "ops/image.hpp"
#include "ops/pooling.hpp"
#include "products.hpp"
#include "weights/format.hpp"

namespace sievelet::python {
namespace {

/// The strides, the padding before and after, and the dilations.
using Numbers = std::array<int64_t, 8>;
using Extents = std::array<int64_t, 4>;
using Name = std::optional<std::string_view>;
using GridParts = std::optional<std::tuple<double, double, std::string_view>>;

ConvGeometry geometry_of(const Numbers& numbers) {
  const auto pair = [&](size_t at) { return HeightWidth(numbers.at(at), numbers.at(at + 1)); };
  return {.stride = pair(0), .padding = pair(2), .dilation = pair(6), .padding_end = pair(4)};
}

std::optional<StaticGrid> grid_of(const GridParts& parts) {
  if (!parts) return std::nullopt;
  const auto [scale, zero_point, dtype] = *parts;
  return StaticGrid{scale, zero_point, dtype_named(dtype)};
}

Call::Result result_in(Call& call, nb::handle framework, nb::handle out, Device device, DType dtype,
                       const Shape& shape) {
  nb::object array = out.is_none() ? framework.attr("empty_channels_last")(
                                         index_of(device), tuple_of(shape), name_of(dtype))
                                   : nb::borrow(out);
  const View view = call.view("out", array, !out.is_none());
  return {std::move(array), view};
}

/// A convolution's arguments, and the call that they make.
struct Arguments {
  Arguments(nb::handle framework, nb::handle given, const Weight& w, nb::handle bias,
            const nb::tuple& steps, const Numbers& geometry, const GridParts& grid)
      : call(framework),
        x(call.operand("x", given)),
        options{call.optional_view("bias", bias), epilogue_of(call, steps), geometry_of(geometry)},
        conv(x, w, options, call.stream(w.device()), grid_of(grid)) {}

  Call call;
  Operand x;
  ConvOptions options;
  ConvCall conv;
};

nb::object convolve(nb::handle framework, nb::handle x, const Weight& w, nb::handle bias,
                    const nb::tuple& steps, const Numbers& geometry, const GridParts& grid,
                    nb::handle out, Name out_dtype, nb::handle streams) {
  Arguments arguments(framework, x, w, bias, steps, geometry, grid);
  Call& call = arguments.call;
  const ConvCall& conv = arguments.conv;
  const DType dtype = out_dtype ? dtype_named(*out_dtype) : conv.default_dtype();
  const Call::Result y = result_in(call, framework, out, w.device(), dtype, conv.result_shape());
  if (out_dtype) check_dtype("out", y.view.dtype, {dtype});
  const Context context = call.context(w.device(), conv.workspace_bytes());
  if (!streams.is_none()) call.note_use(streams);
  without_gil([&] { conv.run(context, y.view); });
  return y.array;
}

/// Plans a convolution without running it, and returns the answer of one of `ConvCall`'s methods.
template <auto Method>
auto ask(nb::handle framework, nb::handle x, const Weight& w, nb::handle bias,
         const nb::tuple& steps, const Numbers& geometry) {
  return (Arguments(framework, x, w, bias, steps, geometry, std::nullopt).conv.*Method)();
}

/// For a layer that has not been packed yet, whose x is channels-last.
double conv_microseconds(int index, const Extents& x, const Extents& w, const Numbers& geometry,
                         std::string_view x_dtype, int result_bytes, bool dynamic) {
  const Device device = device_at(index);
  const Architecture architecture = facts_of(device).architecture;
  const Filter filter = Filter::of("w", {w[0], w[1], w[2], w[3]});
  const auto depth = static_cast<int32_t>(FilterOrder::of(filter, architecture).depth());
  const auto rows = static_cast<int32_t>(w[0]);
  const Weight weight(std::make_shared<const Weight::Packed>(Weight::Packed{
      .layout = weights::typical_layout(architecture, DType::int8, rows, depth, 0, 1),
      .device = device,
      .dtype = DType::int8,
      .rows = rows,
      .filter = filter}));
  const View images =
      channels_last(nullptr, dtype_named(x_dtype), {x[0], x[1], x[2], x[3]}, device);
  const Operand operand(images);
  const Epilogue rectified = Epilogue().relu();
  const ConvOptions options{.epilogue = result_bytes == 1 ? rectified.quantize(1) : rectified,
                            .geometry = geometry_of(geometry)};
  const bool is_static = !dynamic && !is_byte(images.dtype);
  return ConvCall(operand, weight, options, std::nullopt,
                  is_static ? std::optional(StaticGrid()) : std::nullopt)
      .microseconds();
}

/// `q` is the parts of a `Quantized` to fill in.
void quantize_into(nb::handle framework, nb::handle x, nb::handle q, bool dynamic) {
  Call call(framework);
  const View values = call.view("x", x);
  check_images("x", values.shape);
  call.view("out", q[0], true);
  const Operand result = call.operand("out", q);
  const Context context =
      call.context(values.device, dynamic ? quantize_image_workspace(values) : 0);
  const WithoutGil without_gil;
  (dynamic ? quantize_image_dynamic : quantize_image)(
      context, values, {array_of("out", result), result.scale, result.zero_point});
}

nb::object max_pooled(nb::handle framework, nb::handle x, const std::array<int64_t, 2>& kernel,
                      const Numbers& geometry, bool ceil_mode, nb::handle out) {
  Call call(framework);
  const View values = call.view("x", x);
  const PoolOptions options{{kernel[0], kernel[1]}, geometry_of(geometry), ceil_mode};
  const Call::Result y = result_in(call, framework, out, values.device, values.dtype,
                                   max_pool2d_shape(values.shape, options));
  const Context context = call.context(values.device, 0);
  without_gil([&] { max_pool2d(context, values, y.view, options); });
  return y.array;
}

nb::object averaged(nb::handle framework, nb::handle x, Name out_dtype) {
  Call call(framework);
  const Operand operand = call.operand("x", x);
  const View& values = array_of("x", operand);
  check_images("x", values.shape);
  const DType dtype = out_dtype               ? dtype_named(*out_dtype)
                      : is_byte(values.dtype) ? DType::float32
                                              : values.dtype;
  check_dtype("out_dtype", dtype, float_types);
  const Call::Result y =
      call.allocate(values.device, dtype, appended(leading(values.shape, 2), {1, 1}));
  const Context context = call.context(values.device, 0);
  without_gil([&] { global_average_pool(context, operand, y.view); });
  return y.array;
}

}  // namespace

void bind_images(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("conv2d", convolve, any, any, any, any, any, any, any, any, any,
             nb::arg("streams") = nb::none());
  module.def("explain_conv2d", ask<&ConvCall::explain>, any, any, any, any, any, any);
  module.def("conv2d_plans", ask<&ConvCall::candidates>, any, any, any, any, any, any);
  module.def("conv2d_microseconds", conv_microseconds);
  module.def("quantize_image", quantize_into, any, any, any, any);
  module.def("max_pool2d", max_pooled, any, any, any, any, any, any);
  module.def("global_average_pool", averaged, any, any, any);
}

}  // namespace sievelet::python

// What the planner predicts for a layer that has not been packed yet.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cmath>

#include "arrays.hpp"
#include "plan/product.hpp"

namespace sievelet::python {
namespace {

/// The layout that packing would give a weight whose strips all keep `density` of their columns.
Layout typical_layout(const DeviceFacts& device, DType dtype, int32_t features, int32_t depth,
                      int vector, double density) {
  const double widening = vector > 0 ? std::min(8.0 / vector, 1 / std::max(density, 1e-6)) : 1;
  const auto [format, strip] = choose_format(device.architecture, dtype, vector, widening);
  Layout layout{
      .format = format, .dtype = dtype, .features = features, .depth = depth, .strip = strip};
  if (vector > 0 && strip > vector) density *= widening;
  const double kept = density * depth;
  layout.bytes = static_cast<size_t>(kept * features * size_of(dtype));
  if (is_dense(format)) return layout;

  int height = strip;
  double steps = kept;
  if (format == Format::gather) steps = kept / gather::slots;
  if (format == Format::bands) {
    height = bands::features;
    // A tile of K that keeps anything takes a whole step.
    steps = std::max<double>(kept * size_of(dtype) * bands::features / bands::step_bytes,
                             layout.depth_tiles());
  }
  layout.longest = static_cast<int64_t>(std::ceil(steps));
  layout.steps = layout.longest * ceil_div(features, height);
  return layout;
}

double product_microseconds(int index, std::string_view dtype, int32_t features, int32_t depth,
                            int32_t tokens, int vector, double density) {
  const DeviceFacts& device = facts_of(device_at(index));
  const Layout layout =
      typical_layout(device, dtype_named(dtype), features, depth, vector, density);
  const bool token_major = index < 0 && layout.strip >= least_token_major_strip;
  return plan_product(device, layout, {.tokens = tokens, .token_major = token_major}).microseconds;
}

double float_microseconds(int index, std::string_view dtype, int32_t features, int32_t depth,
                          int32_t tokens) {
  const Layout layout{.dtype = dtype_named(dtype), .features = features, .depth = depth};
  return dense_microseconds(facts_of(device_at(index)), layout, {.tokens = tokens});
}

}  // namespace

void bind_costs(nb::module_& module) {
  module.def("product_microseconds", product_microseconds);
  module.def("float_microseconds", float_microseconds);
  module.def("gpu_bytes_per_microsecond", [](int index) {
    const DeviceFacts& device = facts_of(device_at(index));
    return device.bytes_per_clock * device.clocks_per_us;
  });
}

}  // namespace sievelet::python

// What the planner predicts for a layer that has not been packed yet.
#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "ops/weight.hpp"
#include "weights/format.hpp"

namespace sievelet::python {
namespace {

double product_microseconds(int index, std::string_view dtype, int32_t features, int32_t depth,
                            int32_t tokens, int vector, double density, bool token_major,
                            float epilogue_ops, int result_bytes, bool two_four) {
  const DeviceFacts& device = facts_of(device_at(index));
  Weight::Packed weight{.layout = weights::typical_layout(device.architecture, dtype_named(dtype),
                                                          features, depth, vector, density),
                        .device = device_at(index)};
  if (two_four && weights::choose_two_four(weight.layout, device.architecture)) {
    weights::format_of(weight.layout).estimate(weight.layout, depth);
  }
  const ProductSize size{
      .tokens = tokens,
      .token_major = !weight.prefers_feature_major() || (token_major && weight.device.is_cuda()),
      .epilogue_ops = epilogue_ops,
      .result_bytes = result_bytes};
  return plan_product(device, weight.layout, size).microseconds;
}

double float_microseconds(int index, std::string_view dtype, int32_t features, int32_t depth,
                          int32_t tokens) {
  const Layout layout{
      .type = OperandType::of(dtype_named(dtype)), .features = features, .depth = depth};
  return dense_microseconds(facts_of(device_at(index)), layout, {.tokens = tokens});
}

}  // namespace

void bind_costs(nb::module_& module) {
  const auto given = nb::arg();
  module.def("product_microseconds", product_microseconds, given, given, given, given, given, given,
             given, given, nb::arg("epilogue_ops") = 0.0F, nb::arg("result_bytes") = 2,
             nb::arg("two_four") = false);
  module.def("float_microseconds", float_microseconds);
  module.def("gpu_bytes_per_microsecond", [](int index) {
    const DeviceFacts& device = facts_of(device_at(index));
    return device.bytes_per_clock * device.clocks_per_us;
  });
}

}  // namespace sievelet::python

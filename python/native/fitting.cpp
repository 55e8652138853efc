// The planner with constants other than its own, for `python -m bench.fit`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>

#include "arrays.hpp"
#include "core/errors.hpp"
#include "plan/costs.hpp"
#include "weights/format.hpp"

namespace sievelet::python {
namespace {

Costs costs_of(const std::vector<double>& values) {
  std::array<double, sizeof(Costs) / sizeof(double)> members{};
  if (values.size() != members.size()) {
    fail("there are ", values.size(), " constants; expected the ", members.size(),
         " that this build has");
  }
  std::ranges::copy(values, members.begin());
  return std::bit_cast<Costs>(members);
}

/// `vector` and `density` are as `typical_layout` takes them.
std::vector<Plan> priced_plans(const DeviceFacts& device, const ProductSize& size,
                               const std::vector<double>& costs, std::string_view dtype,
                               int32_t features, int32_t depth, int vector, double density,
                               bool two_four) {
  Layout layout = weights::typical_layout(device.architecture, dtype_named(dtype), features, depth,
                                          vector, density);
  if (two_four) {
    weights::choose_two_four(layout, device.architecture);
    weights::format_of(layout).estimate(layout, depth);
  }
  return candidate_plans(device, layout, size, costs_of(costs));
}

}  // namespace

void bind_fitting(nb::module_& module) {
  nb::class_<DeviceFacts>(module, "DeviceFacts")
      .def(nb::init<>())
      .def_rw("name", &DeviceFacts::name)
      .def_prop_rw(
          "architecture", [](const DeviceFacts& device) { return int(device.architecture); },
          [](DeviceFacts& device, int number) { device.architecture = Architecture(number); })
      .def_rw("sms", &DeviceFacts::sms)
      .def_rw("shared_bytes", &DeviceFacts::shared_bytes)
      .def_rw("l2_bytes", &DeviceFacts::l2_bytes)
      .def_rw("bytes_per_clock", &DeviceFacts::bytes_per_clock)
      .def_rw("clocks_per_us", &DeviceFacts::clocks_per_us)
      .def_rw("max_cluster", &DeviceFacts::max_cluster);
  nb::class_<ProductSize>(module, "ProductSize")
      .def(nb::init<>())
      .def_rw("batch", &ProductSize::batch)
      .def_rw("tokens", &ProductSize::tokens)
      .def_rw("fused_gate", &ProductSize::fused_gate)
      .def_rw("token_major", &ProductSize::token_major)
      .def_rw("features_are_columns", &ProductSize::features_are_columns)
      .def_rw("epilogue_ops", &ProductSize::epilogue_ops)
      .def_rw("result_bytes", &ProductSize::result_bytes)
      .def_rw("x_alignment", &ProductSize::x_alignment);
  module.def("device_facts", [](int index) { return facts_of(device_at(index)); });
  const auto any = nb::arg();
  module.def("priced_plans", priced_plans, any, any, any, any, any, any, any, any,
             nb::arg() = false);
}

}  // namespace sievelet::python

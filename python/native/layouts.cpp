// Weights as a traced graph holds them: bytes, which several may share, and a line of text.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "ops/layout_text.hpp"
#include "ops/stack.hpp"
#include "ops/weight.hpp"

namespace sievelet::python {
namespace {

Weight over(const Weight& weight, nb::handle framework, nb::handle buffer) {
  return weight_over(weight, Call(framework).view("weight", buffer));
}

auto bytes_of(nb::pointer_and_handle<Weight> weight) {
  const auto bytes = weight.p->buffer();
  const Device device = weight.p->device();
  return nb::ndarray<nb::array_api, uint8_t>(
      const_cast<std::byte*>(bytes.data()), {bytes.size()}, weight.h, {}, nb::dtype<uint8_t>(),
      device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value, device.index);
}

/// Returns the stack, and the framework's array that holds its buffer, if one does.
nb::tuple stack_weights(nb::handle framework, const std::vector<Weight>& weights) {
  Call call(framework);
  PackOptions placement{.device = weights.at(0).device()};
  nb::object buffer = nb::none();
  call.provide_buffer(placement, buffer);
  const Weight stacked = without_gil([&] { return stack(weights, placement.allocate); });
  return nb::make_tuple(stacked, buffer);
}

}  // namespace

void bind_layouts(nb::module_& module) {
  module.def("layout_of", layout_of);
  module.def("read_layout", read_layout);
  module.def("weight_over", over);
  module.def("bytes_of", bytes_of);
  module.def("stack_kind", stack_kind);
  module.def("stack", stack_weights);
  module.def("window", window);
}

}  // namespace sievelet::python

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "core/errors.hpp"
#include "plan/backend.hpp"
#include "products.hpp"

namespace sievelet::python {
namespace {

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): the signal's handler has raised
  } catch (const Error& error) {
    PyObject* type = error.kind() == Error::Kind::value    ? PyExc_ValueError
                     : error.kind() == Error::Kind::type   ? PyExc_TypeError
                     : error.kind() == Error::Kind::memory ? PyExc_MemoryError
                                                           : PyExc_RuntimeError;
    // A message may quote a file name that is not UTF-8.
    PyErr_SetObject(type, nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("VERSION") = version();
  module.def("devices", [] {
    nb::dict described;
    for (const Device device : devices()) described[join(device).c_str()] = describe(device);
    return described;
  });
  module.def("set_num_threads", set_num_threads);
  module.def("limit_to_avx2", cpu::limit_to_avx2);
  bind_arrays(module);
  bind_weights(module);
  bind_layouts(module);
  bind_files(module);
  bind_products(module);
  bind_images(module);
  bind_rowwise(module);
  bind_layers(module);
  bind_nms(module);
  bind_costs(module);
  bind_fitting(module);
  bind_graph(module);
}

}  // namespace sievelet::python

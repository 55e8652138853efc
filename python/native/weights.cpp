// Matrices, pruning and packing.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "core/checks.hpp"
#include "core/workspace.hpp"
#include "matrix/strips.hpp"
#include "ops/weight.hpp"
#include "sievelet/prune.hpp"

namespace sievelet::python {
namespace {

template <class T>
using HostVector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Name = std::optional<std::string_view>;

Matrix from_coordinates(int64_t rows, int64_t columns, const HostVector<int64_t>& row,
                        const HostVector<int64_t>& column, const HostVector<double>& value) {
  if (std::max(rows, columns) > max_extent / 2) {
    fail("weight has shape ", Shape{rows, columns}, "; expected each at most ", max_extent / 2);
  }
  formats::Entries entries{.rows = rows, .columns = columns};
  for (size_t i = 0; i < value.size(); ++i) {
    if (row(i) < 0 || row(i) >= rows || column(i) < 0 || column(i) >= columns) {
      fail("weight has an entry at ", Shape{row(i), column(i)}, "; expected it within ",
           Shape{rows, columns});
    }
    entries.entries.push_back({int32_t(row(i)), int32_t(column(i)), value(i)});
  }
  return matrix_of("weight", std::move(entries));
}

/// Returns the weight, and the framework's array that holds its buffer, if one does.
nb::tuple pack_weight(nb::handle framework, nb::handle weight, int vector, nb::handle gate,
                      Name dtype, Name device, bool two_four) {
  Call call(framework);
  const Matrix* matrix = nb::isinstance<Matrix>(weight) ? nb::inst_ptr<Matrix>(weight) : nullptr;
  const Operand values = matrix != nullptr ? Operand() : call.operand("weight", weight);
  PackOptions options{.vector = vector};
  if (two_four) options.pattern = Pattern::two_four;
  if (!gate.is_none()) options.gate = call.operand("gate", gate);
  if (dtype) options.dtype = dtype_named(*dtype);
  const Device home = matrix != nullptr ? Device::cpu() : array_of("weight", values).device;
  options.device = device ? device_named(*device) : home;
  nb::object buffer = nb::none();
  call.provide_buffer(options, buffer);
  const Weight packed = without_gil(
      [&] { return matrix != nullptr ? pack(*matrix, options) : pack(values, options); });
  return nb::make_tuple(packed, buffer);
}

nb::tuple unpack_weight(const Weight& weight, nb::handle framework, bool gate) {
  Call call(framework);
  const Weight::Values host = weight.to_dense(gate);
  const Device device = call.nearest(weight.device());
  if (!is_byte(weight.dtype())) return nb::make_tuple(call.hand_over(host.values, device));
  return nb::make_tuple(call.hand_over(host.values, device), call.hand_over(host.scale, device),
                        call.hand_over(host.zero_point, device));
}

nb::tuple prune_weight(nb::handle framework, nb::handle weight, double sparsity, int vector,
                       nb::handle scores, bool aligned, bool two_four) {
  Call call(framework);
  const View values = call.view("weight", weight);
  const PruneOptions options{vector, call.optional_view("scores", scores), aligned,
                             two_four ? Pattern::two_four : Pattern::column_vectors};
  const Pruned pruned = without_gil([&] { return prune(values, sparsity, options); });
  return nb::make_tuple(call.hand_over(pruned.mask, values.device), pruned.sparsity);
}

}  // namespace

void bind_weights(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Matrix>(module, "Matrix")
      .def_prop_ro("shape",
                   [](const Matrix& m) {
                     return tuple_of({m.rows, m.columns});
                   })
      .def_prop_ro("nnz", &Matrix::nnz)
      .def("to_dense", [](const Matrix& matrix, nb::handle framework) {
        return Call(framework).hand_over(matrix.to_dense(), Device::cpu());
      });
  module.def("read_matrix", read_matrix, nb::call_guard<nb::gil_scoped_release>());
  module.def("matrix_from_coordinates", from_coordinates);

  nb::class_<Weight>(module, "Weight")
      .def_prop_ro("shape", [](const Weight& w) { return tuple_of(w.shape()); })
      .def_prop_ro("dtype", [](const Weight& w) { return name_of(w.dtype()); })
      .def_prop_ro("device", [](const Weight& w) { return join(w.device()); })
      .def_prop_ro("vector", &Weight::vector)
      .def_prop_ro("is_two_four", [](const Weight& w) { return w.pattern() == Pattern::two_four; })
      .def_prop_ro("density", &Weight::density)
      .def_prop_ro("has_gate", &Weight::has_gate)
      .def_prop_ro("rotation", &Weight::rotation)
      .def_prop_ro("prefers_feature_major",
                   [](const Weight& w) { return w.packed().prefers_feature_major(); })
      .def_prop_ro("nbytes", [](const Weight& w) { return w.buffer().size(); })
      .def("to_dense", unpack_weight)
      .def("relocated", [](const Weight& w, nb::handle framework, nb::handle buffer) {
        return w.relocated(Call(framework).view("buffer", buffer).data);
      });
  module.def("pack", pack_weight, any, any, any, any, any, any, any);
  module.def("prune", prune_weight, any, any, any, any, any, any, any);
}

}  // namespace sievelet::python

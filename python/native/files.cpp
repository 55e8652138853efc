// Saving and loading.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "device/facts.hpp"
#include "formats/error_context.hpp"
#include "formats/quoting.hpp"
#include "sievelet/store.hpp"
#include "store/graph_file.hpp"

namespace sievelet::python {
namespace {

using Path = std::filesystem::path;
using store::ArchiveReader;

/// Returns the weight that `pack` makes of a placement, and the framework's array that holds its
/// buffer, if one does.
template <class Pack>
nb::tuple placed(Call& call, std::string_view device, const Pack& pack) {
  PackOptions placement{.device = device_named(device)};
  facts_of(*placement.device);  // so that a missing device is not blamed on the file
  nb::object buffer = nb::none();
  call.provide_buffer(placement, buffer);
  const Weight weight = without_gil([&] { return pack(placement); });
  return nb::make_tuple(weight, buffer);
}

nb::dict weight_parts(nb::handle framework, const Weight& weight) {
  Call call(framework);
  nb::dict arrays;
  for (const auto& [part, array] : without_gil([&] { return store::parts_of(weight); })) {
    arrays[part.c_str()] = call.hand_over(array, Device::cpu());
  }
  return arrays;
}

nb::tuple weight_from_parts(nb::handle framework, const nb::dict& arrays, std::string_view device) {
  Call call(framework);
  std::map<std::string, formats::Tensor> tensors;
  for (const auto [key, array] : arrays) {
    const auto part = nb::cast<std::string>(key);
    tensors[part] = formats::Tensor::of(call.view(part.c_str(), array));
  }
  return placed(call, device, [&](const PackOptions& placement) {
    return with_error_context("weight", [&] {
      const store::WeightParts parts([&](const std::string& part) {
        return tensors.contains(part) ? &tensors.at(part) : nullptr;
      });
      return parts.pack(placement);
    });
  });
}

void save_checkpoint(nb::handle framework, const Path& path, const nb::dict& items) {
  Call call(framework);
  store::ArchiveWriter archive;
  for (const auto [key, value] : items) {
    const auto name = nb::cast<std::string>(key);
    if (nb::isinstance<Weight>(value)) {
      const Weight& weight = *nb::inst_ptr<Weight>(value);
      without_gil([&] { return archive.add(name, weight); });
    } else {
      archive.add(name, call.view(join("obj[", in_quotes(name), "]").c_str(), value));
    }
  }
  without_gil([&] { archive.write(path, store::Kind::checkpoint); });
}

nb::list entries_of(const ArchiveReader& archive) {
  nb::list entries;
  for (const auto& [name, is_weight, stored] : archive.entries()) {
    entries.append(nb::make_tuple(name, is_weight, stored));
  }
  return entries;
}

nb::tuple read_weight(const ArchiveReader& archive, nb::handle framework, size_t index,
                      std::string_view device) {
  Call call(framework);
  return placed(call, device, [&](const PackOptions& placement) {
    return archive.read_weight(archive.entries().at(index), placement);
  });
}

nb::object read_array(const ArchiveReader& archive, nb::handle framework, size_t index,
                      std::string_view device) {
  const Array host = without_gil([&] { return archive.read_array(archive.entries().at(index)); });
  Call call(framework);
  return call.hand_over(host, call.nearest(device_named(device)));
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("weight_parts", weight_parts);
  module.def("weight_from_parts", weight_from_parts);
  module.def("save_weight", nb::overload_cast<const Path&, const Weight&>(save),
             nb::call_guard<nb::gil_scoped_release>());
  module.def("save_graph", nb::overload_cast<const Path&, const Graph&>(save),
             nb::call_guard<nb::gil_scoped_release>());
  module.def("save_checkpoint", save_checkpoint);
  nb::class_<ArchiveReader>(module, "Archive")
      .def(nb::init<const Path&>())
      .def_prop_ro("kind", [](const ArchiveReader& archive) { return name_of(archive.kind()); })
      .def_prop_ro("entries", entries_of)
      .def("read_weight", read_weight)
      .def("read_array", read_array)
      .def("read_graph", [](const ArchiveReader& archive, std::string_view device) {
        return without_gil([&] { return store::read_graph(archive, device_named(device)); });
      });
}

}  // namespace sievelet::python

#include <iostream>

#include "bench_utils/arrays.hpp"
#include "describe.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "sievelet/sievelet.hpp"
#include "store/archive.hpp"
#include "tensor_files.hpp"

namespace sievelet::cli {
namespace {

Weight pack_as_int8(const View& matrix, const PackOptions& options) {
  const Array floats = bench_utils::converted(matrix, DType::float32, Device::cpu());
  const Array values(DType::int8, matrix.shape);
  const Array scales(DType::float32, {matrix.shape[0], 1});
  const Array workspace(DType::uint8, {int64_t(quantize_dynamic_workspace(floats))});
  const Quantized quantized{values, scales};
  quantize_dynamic({.workspace = workspace.bytes()}, floats, quantized);
  return pack(quantized, options);
}

Weight pack_as(const std::optional<std::string>& dtype, const View& matrix, PackOptions options) {
  if (dtype == "int8") return pack_as_int8(matrix, options);
  if (!dtype && matrix.dtype == DType::float64) fail("is float64; expected --dtype, to round it");
  options.dtype = dtype ? dtype_named(*dtype) : matrix.dtype;
  return pack(matrix, options);
}

/// The name that each array is stored under, which tied ones share.
using StoredNames = std::map<std::string, std::string>;

/// Adds the weights of a file that was packed before, and returns its arrays and metadata.
formats::Safetensors carry_over(const std::string& path, store::ArchiveWriter& writer,
                                StoredNames& stored) {
  const store::ArchiveReader reader(path);
  reader.expect(store::Kind::checkpoint);
  store::Loader loader(reader, {});
  formats::Safetensors rest{.metadata = reader.metadata()};
  for (const store::Entry& entry : reader.entries()) {
    if (entry.is_weight) {
      writer.add(entry.name, loader.weight(entry));
    } else {
      rest.tensors[entry.name] = reader.tensor(entry);
      stored[entry.name] = entry.stored;
    }
  }
  return rest;
}

/// Makes the folder, and returns the file in it that `sievelet.torch.load` looks for.
std::string model_file_in(const std::filesystem::path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (error) fail(folder.string(), ": cannot be written as a folder: ", error.message());
  const auto file = folder / "sievelet.safetensors";
  formats::check_writable(file);
  return file;
}

void copy_configuration(const std::filesystem::path& from, const std::filesystem::path& to) {
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (exists(from / name)) formats::write_file(to / name, formats::read_file(from / name));
  }
}

}  // namespace

void PackCommand::run() const {
  if (formats::is_npy(output)) fail("--output is ", output, "; expected a .safetensors file");
  const bool writes_folder = is_folder(input) && formats::extension_of(output) != ".safetensors";
  if (!writes_folder) formats::check_writable(output);
  store::ArchiveWriter writer;
  formats::Safetensors file = open_tensors(input);
  StoredNames stored;
  if (store::is_archive(file)) file = carry_over(input, writer, stored);
  Selection selection(*this, file.tensors);
  const std::filesystem::path target = writes_folder ? model_file_in(output) : output;
  for (const auto& [key, value] : file.metadata) writer.set_metadata(key, value);
  // Tied arrays stay tied if they come out alike: as they are, or packed along the same axis.
  std::map<std::string, size_t> entries;
  const auto add_once = [&](const std::string& name, const std::string& form,
                            const auto& contents) {
    const auto [entry, is_new] =
        entries.try_emplace(join(form, ':', stored.contains(name) ? stored[name] : name));
    entry->second = is_new ? writer.add(name, contents) : writer.add_alias(name, entry->second);
  };
  PackOptions options{.vector = vector_named(vector)};
  if (pattern) options.pattern = Pattern::two_four;
  for (const auto& [name, tensor] : file.tensors) {
    if (!selection.contains(name)) {
      add_once(name, "", tensor);
      continue;
    }
    selection.process(name, tensor.read(), [&, &name = name](const View& matrix) {
      const Weight weight = pack_as(dtype, matrix, options);
      add_once(name, join(matrix.shape, matrix.strides), store::parts_of(weight));
      return format_of(weight);
    });
  }
  writer.write(target, formats::is_npy(input) ? store::Kind::weight : store::Kind::checkpoint);
  if (writes_folder) copy_configuration(input, output);
  std::cerr << "packed " << selection.size() << " of " << file.tensors.size() << " tensors into "
            << output << '\n';
}

}  // namespace sievelet::cli

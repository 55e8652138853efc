#include "tensor_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <iostream>

#include "core/checks.hpp"
#include "formats/error_context.hpp"
#include "formats/file.hpp"
#include "formats/json.hpp"
#include "formats/npy.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::cli {
namespace {

using Globs = std::vector<std::string>;

bool matches(const Globs& globs, const std::string& name) {
  return std::ranges::any_of(globs, [&](const std::string& glob) {
    return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  });
}

/// An empty one has nothing to work on, and its file does not bound its other side.
bool is_float_matrix(const formats::Tensor& tensor) {
  return tensor.extents.size() == 2 && tensor.size > 0 &&
         std::ranges::count(real_types, tensor.dtype()) > 0;
}

/// Tables that are looked up, not multiplied, by the names that common models give them.
bool is_embedding(const std::string& name) {
  return matches({"*[eE]mbed*", "*wte.weight", "*wpe.weight", "shared.weight"}, name);
}

/// A glob that matches nothing is most likely a slip.
void check_globs(const char* flag, const Globs& globs, const Tensors& tensors) {
  for (const std::string& glob : globs) {
    if (std::ranges::none_of(tensors,
                             [&](const auto& one) { return matches({glob}, one.first); })) {
      fail(flag, ' ', in_quotes(glob), " matches no tensor; expected a pattern for ",
           "whole names, such as '*.fc1.*'. `sievelet inspect` lists them");
    }
  }
}

formats::Json read_json(const std::filesystem::path& path) {
  return formats::Json::parse(path, formats::as_utf8(path, formats::read_file(path)));
}

formats::Safetensors open_folder(const std::filesystem::path& folder) {
  const auto config = folder / "config.json";
  if (exists(config) && read_json(config).find("quantization_config")) {
    fail(config.string(), ": has a quantization_config; expected a float model. ",
         "sievelet.torch.load reads a quantized one as it is");
  }
  const auto single = folder / "model.safetensors";
  const auto index = folder / "model.safetensors.index.json";
  if (exists(single)) return formats::open_safetensors(single);
  if (!exists(index)) {
    fail(folder.string(), ": holds neither model.safetensors nor model.safetensors.index.json; ",
         "expected a folder that save_pretrained wrote");
  }
  const formats::Json places = read_json(index)["weight_map"];
  std::map<std::string, formats::Safetensors> shards;
  formats::Safetensors whole;
  for (const std::string& name : places.keys()) {
    const std::string file = places[name].text();
    if (std::filesystem::path(file).filename() != file) places[name].refuse("a file beside it");
    const auto [place, is_new] = shards.try_emplace(file);
    formats::Safetensors& shard = place->second;
    if (is_new) shard = formats::open_safetensors(folder / file);
    if (!shard.tensors.contains(name)) {
      fail((folder / file).string(), ": lacks ", in_quotes(name), ", which the index places there");
    }
  }
  for (auto& [file, shard] : shards) {
    whole.tensors.merge(shard.tensors);
    whole.metadata.merge(shard.metadata);
    if (!shard.tensors.empty()) {
      fail((folder / file).string(), ": holds ", in_quotes(shard.tensors.begin()->first),
           ", as another shard does; expected each tensor once");
    }
  }
  return whole;
}

}  // namespace

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

formats::Safetensors open_tensors(const std::string& path) {
  if (is_folder(path)) return open_folder(path);
  if (!formats::is_npy(path)) return formats::open_safetensors(path);
  return {.tensors = {{"weight", formats::Tensor::of(formats::read_npy(path))}}};
}

int vector_named(const std::string& name) {
  return name == "auto" ? auto_vector : name == "dense" ? dense_vector : std::stoi(name);
}

Selection::Selection(const TensorFlags& flags, const Tensors& tensors) : flags_(flags) {
  check_globs("--only", flags.only, tensors);
  check_globs("--skip", flags.skip, tensors);
  check_globs("--transposed", flags.transposed, tensors);
  for (const auto& [name, tensor] : tensors) {
    if (!is_float_matrix(tensor) || matches(flags.skip, name)) continue;
    if (flags.only.empty() ? !is_embedding(name) : matches(flags.only, name)) {
      names_.insert(name);
    } else if (flags.only.empty()) {
      std::cerr << "leaving " << printable(name) << ", an embedding; --only takes it\n";
    }
  }
  if (!names_.empty()) return;
  if (formats::is_npy(flags.input) && !is_float_matrix(tensors.begin()->second)) {
    const Array array = tensors.begin()->second.read();
    fail(flags.input, ": is ", array.dtype, ' ', array.shape,
         "; expected floats of shape [N, K], with N and K above 0");
  }
  fail(flags.input, ": none of its ", tensors.size(), " tensors is chosen; expected a float ",
       "tensor of shape [N, K] that --only and --skip let through");
}

void Selection::process(const std::string& name, const View& stored,
                        const std::function<std::string(const View&)>& work) {
  const View matrix = matches(flags_.transposed, name) ? stored.transposed() : stored;
  std::cerr << '[' << ++started_ << '/' << size() << "] " << printable(name) << ' ' << matrix.shape
            << ' ';
  try {
    std::cerr << with_error_context(join(flags_.input, ": ", in_quotes(name)), [&] {
      return work(matrix);
    }) << '\n';
  } catch (...) {
    std::cerr << '\n';
    throw;
  }
}

}  // namespace sievelet::cli

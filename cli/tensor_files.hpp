// What `prune` and `pack` share: choosing a file's matrices, and reporting on each in turn.
#pragma once

#include <functional>
#include <set>

#include "commands.hpp"
#include "formats/safetensors.hpp"

namespace sievelet::cli {

using Tensors = std::map<std::string, formats::Tensor>;

bool is_folder(const std::string& path);

/// A safetensors file, a Hugging Face folder's shards as one, or a .npy file as one tensor named
/// "weight".
formats::Safetensors open_tensors(const std::string& path);

/// The value of `--vector` as the library takes it.
int vector_named(const std::string& name);

/// The matrices that a command works on.
class Selection {
 public:
  Selection(const TensorFlags& flags, const Tensors& tensors);

  [[nodiscard]] bool contains(const std::string& name) const { return names_.contains(name); }
  [[nodiscard]] size_t size() const { return names_.size(); }

  /// Calls `work` with `stored` seen as `[N, K]`, and shows progress and what `work` says of it.
  void process(const std::string& name, const View& stored,
               const std::function<std::string(const View&)>& work);

 private:
  const TensorFlags& flags_;
  std::set<std::string> names_;
  size_t started_ = 0;
};

}  // namespace sievelet::cli

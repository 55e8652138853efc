#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "sievelet/graph.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// Weights by name, and the plain arrays that go with them, such as biases. No name is in both.
struct Checkpoint {
  std::map<std::string, Weight> weights = {};
  std::map<std::string, Array> arrays = {};
};

/// Writes one safetensors file, which any device and every later release can load. The old file
/// stays until the new one is whole, and what is used twice is stored once. Synchronous.
void save(const std::filesystem::path& path, const Weight& weight);
void save(const std::filesystem::path& path, const Checkpoint& checkpoint);
void save(const std::filesystem::path& path, const Graph& graph);

/// Reads what `save` wrote, and packs it for `device`: `load<Weight>(path)`. A file that is
/// damaged, of a newer format or of another kind is refused. Synchronous.
template <class Saved>
Saved load(const std::filesystem::path& path, Device device = Device::cpu()) = delete;

template <>
Weight load(const std::filesystem::path& path, Device device);
template <>
Checkpoint load(const std::filesystem::path& path, Device device);
template <>
Graph load(const std::filesystem::path& path, Device device);

}  // namespace sievelet

#include "sievelet/store.hpp"

#include "device/facts.hpp"
#include "formats/quoting.hpp"
#include "store/graph_file.hpp"

namespace sievelet {
namespace {

store::ArchiveReader open(const std::filesystem::path& path, store::Kind kind, Device device) {
  facts_of(device);  // so that a missing device is not blamed on the file
  store::ArchiveReader archive(path);
  archive.expect(kind);
  return archive;
}

}  // namespace

void save(const std::filesystem::path& path, const Weight& weight) {
  store::ArchiveWriter archive;
  archive.add("weight", weight);
  archive.write(path, store::Kind::weight);
}

void save(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  store::ArchiveWriter archive;
  for (const auto& [name, array] : checkpoint.arrays) {
    if (checkpoint.weights.contains(name)) {
      fail("checkpoint has both a weight and an array named ", in_quotes(name),
           "; expected distinct names");
    }
    if (array.data == nullptr) {
      fail("checkpoint's array ", in_quotes(name), " has no memory; expected values");
    }
    archive.add(name, array);
  }
  for (const auto& [name, weight] : checkpoint.weights) archive.add(name, weight);
  archive.write(path, store::Kind::checkpoint);
}

void save(const std::filesystem::path& path, const Graph& graph) {
  store::write_graph(path, graph);
}

template <>
Weight load(const std::filesystem::path& path, Device device) {
  const auto archive = open(path, store::Kind::weight, device);
  return archive.read_weight(archive.entries()[0], {.device = device});
}

template <>
Checkpoint load(const std::filesystem::path& path, Device device) {
  const auto archive = open(path, store::Kind::checkpoint, device);
  store::Loader loader(archive, {.device = device});
  Checkpoint checkpoint;
  for (const store::Entry& entry : archive.entries()) {
    if (entry.is_weight) {
      checkpoint.weights.emplace(entry.name, loader.weight(entry));
    } else {
      checkpoint.arrays.emplace(entry.name, loader.array(entry));
    }
  }
  return checkpoint;
}

template <>
Graph load(const std::filesystem::path& path, Device device) {
  return store::read_graph(open(path, store::Kind::graph, device), device);
}

}  // namespace sievelet

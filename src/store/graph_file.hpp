// A graph in a file: its nodes as they were added, in JSON. Loading checks and fuses them anew.
#pragma once

#include "sievelet/graph.hpp"
#include "store/archive.hpp"

namespace sievelet::store {

void write_graph(const std::filesystem::path& path, const Graph& graph);
Graph read_graph(const ArchiveReader& archive, Device device);

}  // namespace sievelet::store

#include <algorithm>
#include <iostream>

#include "bench_utils/program.hpp"
#include "commands.hpp"
#include "describe.hpp"
#include "formats/quoting.hpp"
#include "graph/dimensions.hpp"
#include "sievelet/sievelet.hpp"
#include "store/graph_file.hpp"

namespace sievelet::cli {
namespace {

/// Rows are printed as they come, because checking a large file takes a while.
class Table {
 public:
  template <class Rows, class Name>
  Table(const Rows& rows, Name name) {
    for (const auto& row : rows) width_ = std::max(width_, printable(row.*name).size());
    width_ = std::min<size_t>(width_, 80);
    print("name", "shape", "bytes", "format");
  }

  void add(const std::string& name, const formats::Tensor& tensor) const {
    std::string extents;
    for (const int64_t extent : tensor.extents) {
      extents += join(extents.empty() ? "" : ", ", extent);
    }
    const std::optional<DType> dtype = tensor.dtype();
    print(name, '[' + extents + ']', join(tensor.size), dtype ? join(*dtype) : tensor.type);
  }

  void print(const std::string& name, const std::string& shape, const std::string& bytes,
             const std::string& format) const {
    std::cout << std::left << std::setw(int(width_)) << printable(name) << "  " << std::setw(16)
              << shape << std::right << std::setw(12) << bytes << "  " << format << '\n';
  }

 private:
  size_t width_ = 4;
};

void print_metadata(const std::map<std::string, std::string>& metadata) {
  for (const auto& [key, value] : metadata) {
    std::cout << "metadata " << printable(key) << ": " << in_quotes(value) << '\n';
  }
}

void print_ports(const char* kind, std::span<const Graph::Port> ports) {
  for (const Graph::Port& port : ports) {
    if (port.counts_rows_of) continue;
    std::cout << kind << ' ' << printable(port.name) << ": " << port.dtype << ' '
              << graph::describe(port.shape) << '\n';
  }
}

/// Each weight is read, and so checked.
void print_entries(const store::ArchiveReader& archive) {
  const auto& entries = archive.entries();
  const Table table(entries, &store::Entry::name);
  std::map<std::pair<bool, std::string>, std::string> first_names;
  for (const store::Entry& entry : entries) {
    const auto [first, is_new] =
        first_names.emplace(std::pair(entry.is_weight, entry.stored), entry.name);
    if (!is_new) {
      table.print(entry.name, "", "0", "the same as " + printable(first->second));
    } else if (entry.is_weight) {
      const Weight weight = archive.read_weight(entry, {});
      int64_t bytes = 0;
      for (const auto& [part, tensor] : archive.parts(entry).tensors()) bytes += tensor.size;
      table.print(entry.name, join(weight.shape()), join(bytes), "weight: " + format_of(weight));
    } else {
      table.add(entry.name, archive.tensor(entry));
    }
  }
}

}  // namespace

void InspectCommand::run() const {
  const Device chosen = bench_utils::choose_device(device);
  const formats::Safetensors plain = formats::open_safetensors(file);
  if (!store::is_archive(plain)) {
    std::cout << file << ": " << plain.tensors.size() << " tensors, not packed\n";
    print_metadata(plain.metadata);
    const Table table(plain.tensors, &decltype(plain.tensors)::value_type::first);
    for (const auto& [name, tensor] : plain.tensors) table.add(name, tensor);
    return;
  }
  const store::ArchiveReader archive(file);
  const std::optional<Graph> graph = archive.kind() == store::Kind::graph
                                         ? std::optional(store::read_graph(archive, chosen))
                                         : std::nullopt;
  std::cout << file << ": a " << name_of(archive.kind()) << ", format " << archive.version()
            << '\n';
  print_metadata(archive.metadata());
  print_entries(archive);
  if (!graph) return;
  std::cout << '\n';
  print_ports("input", graph->inputs());
  print_ports("output", graph->outputs());
  std::cout << graph->explain();
}

}  // namespace sievelet::cli

#include <algorithm>
#include <iostream>

#include "bench_utils/arrays.hpp"
#include "bench_utils/program.hpp"
#include "commands.hpp"
#include "core/checks.hpp"
#include "formats/error_context.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "formats/quoting.hpp"
#include "sievelet/sievelet.hpp"
#include "store/graph_file.hpp"

namespace sievelet::cli {
namespace {

using Ports = std::span<const Graph::Port>;

std::string names_of(Ports ports) {
  std::string names;
  for (const auto& port : ports) names += (names.empty() ? "" : ", ") + in_quotes(port.name);
  return names;
}

/// The file for each port, or an empty name. Arguments are NAME=FILE, or fill the rest in order.
std::vector<std::string> assign(const char* kind, Ports ports,
                                const std::vector<std::string>& arguments) {
  std::vector<std::string> files(ports.size());
  std::vector<std::string> unnamed;
  for (const std::string& argument : arguments) {
    const auto port = std::ranges::find_if(
        ports, [&](const Graph::Port& one) { return argument.starts_with(one.name + '='); });
    if (port == ports.end()) {
      std::error_code ignored;
      if (argument.find('=') < argument.find('/') && !std::filesystem::exists(argument, ignored)) {
        fail(argument, " names no ", kind, "; expected one of ", names_of(ports), ", or ./",
             argument);
      }
      unnamed.push_back(argument);
      continue;
    }
    std::string& file = files[port - ports.begin()];
    if (!file.empty()) fail("the ", kind, ' ', in_quotes(port->name), " is given twice");
    file = argument.substr(port->name.size() + 1);
  }
  if (!unnamed.empty() && std::ssize(unnamed) != std::ranges::count(files, "")) {
    fail(arguments.size(), ' ', kind, " files are given; expected one for each of ",
         names_of(ports), ", in that order or as NAME=FILE");
  }
  for (const std::string& file : unnamed) *std::ranges::find(files, "") = file;
  return files;
}

bool is_float(DType dtype) { return std::ranges::count(real_types, dtype) > 0; }

/// Floats are rounded to the port's type, since numpy's default is float64. Integers must fit it.
Array read_input(const std::string& file, const Graph::Port& port, Device device) {
  const Array given = formats::read_npy(file);
  if (given.dtype == port.dtype) return Array::copy_of(given, device);
  if (is_float(port.dtype)) {
    return with_error_context(file,
                              [&] { return bench_utils::converted(given, port.dtype, device); });
  }
  const std::string expected =
      join("; expected integers that fit ", port.dtype, " for the input ", in_quotes(port.name));
  if (is_float(given.dtype)) fail(file, ": is ", given.dtype, expected);
  const Array narrow(port.dtype, given.shape);
  for (int64_t index = 0, end = given.shape.elements(); index < end; ++index) {
    const auto value = load_as<int64_t>(given.data, given.dtype, index);
    store_as(narrow.data, port.dtype, index, value);
    if (load_as<int64_t>(narrow.data, port.dtype, index) != value) {
      fail(file, ": holds ", value, expected);
    }
  }
  return Array::copy_of(narrow, device);
}

/// The graph `y = linear(x, weight)`, for an x with as many axes as the file's.
Graph graph_of_weight(const store::ArchiveReader& archive, const std::vector<std::string>& inputs,
                      Device device) {
  Graph graph(device);
  const Weight weight = archive.read_weight(archive.entries()[0], {.device = device});
  const Graph::Port port{"x", is_byte(weight.dtype()) ? DType::float32 : weight.dtype()};
  const std::string file = assign("input", {&port, 1}, inputs)[0];
  Graph::Dimensions shape(file.empty() ? 1 : std::max(1, formats::read_npy(file).shape.rank()));
  shape.back() = weight.shape()[1];
  graph.set_outputs({{"y", graph.linear(graph.input(port.name, shape, port.dtype), weight)}});
  return graph;
}

Graph read_model(const RunCommand& command, Device device) {
  const store::ArchiveReader archive(command.model);
  if (archive.kind() == store::Kind::weight) {
    return graph_of_weight(archive, command.inputs, device);
  }
  archive.expect(store::Kind::graph);
  return store::read_graph(archive, device);
}

/// Every output, with those that a count goes with cut to size.
std::vector<Array> evaluate(const Graph& graph, const std::vector<Array>& arrays, bool fuse) {
  const std::vector<View> inputs(arrays.begin(), arrays.end());
  const Ports ports = graph.outputs();
  std::vector<Array> results;
  for (const Shape& shape : graph.output_shapes(inputs)) {
    results.emplace_back(ports[results.size()].dtype, shape, graph.device());
  }
  const Array workspace(DType::uint8, {int64_t(graph.workspace(inputs, fuse))}, graph.device());
  const Context context{.device = graph.device(), .workspace = workspace.bytes()};
  graph.run(context, inputs, std::vector<View>(results.begin(), results.end()), fuse);
  synchronize(context);
  for (size_t index = 0; index < ports.size(); ++index) {
    if (const std::optional<size_t> counted = ports[index].counts_rows_of) {
      const int64_t rows = Array::copy_of(results[index]).as<int64_t>()[0];
      results[*counted] = Array::copy_of(results[*counted].slice(0, 0, rows));
    }
  }
  return results;
}

}  // namespace

void RunCommand::run() const {
  const Graph graph = read_model(*this, bench_utils::choose_device(device));
  const Ports declared = graph.outputs().first(std::ranges::count_if(
      graph.outputs(), [](const Graph::Port& port) { return !port.counts_rows_of; }));
  const std::vector<std::string> targets = assign("output", declared, outputs);
  for (const std::string& target : targets) {
    if (target.empty()) continue;
    formats::check_writable(target);
    if (std::ranges::count(targets, target) > 1) fail(target, ": is given for two outputs");
  }
  std::vector<Array> arrays;
  for (const std::string& file : assign("input", graph.inputs(), inputs)) {
    const Graph::Port& port = graph.inputs()[arrays.size()];
    if (file.empty()) {
      fail("the input ", in_quotes(port.name), " is missing; expected a .npy file");
    }
    arrays.push_back(read_input(file, port, graph.device()));
  }
  const std::vector<Array> results = evaluate(graph, arrays, !unfused);
  for (size_t index = 0; index < declared.size(); ++index) {
    Array result = results[index];
    if (result.dtype == DType::bfloat16) {  // which numpy lacks
      result = bench_utils::converted(result, DType::float32, Device::cpu());
    }
    if (!targets[index].empty()) formats::write_npy(targets[index], result);
    std::cerr << printable(declared[index].name) << ": " << result.dtype << ' ' << result.shape
              << ", on " << graph.device() << ", "
              << (targets[index].empty() ? "not written" : "in " + targets[index]) << '\n';
  }
}

}  // namespace sievelet::cli

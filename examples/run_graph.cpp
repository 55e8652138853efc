// Runs a saved graph with no Python: `run_graph model.safetensors [extent]`.
// Its float inputs are ones and any others zeros; every axis that is not fixed gets `extent`.
#include <algorithm>
#include <iostream>
#include <sievelet/sievelet.hpp>
#include <sstream>
#include <vector>

namespace sv = sievelet;

namespace {

sv::Array input_for(const sv::Graph::Port& port, std::int64_t extent, sv::Device device) {
  sv::Shape shape;
  for (const auto& axis : port.shape) shape.push_back(axis.extent < 0 ? extent : axis.extent);
  const sv::Array values(port.dtype, shape);
  std::ranges::fill(values.bytes(), std::byte{0});
  using enum sv::DType;
  if (port.dtype == float32 || port.dtype == float16 || port.dtype == bfloat16) {
    const sv::Array ones(float32, shape);
    std::ranges::fill(ones.as<float>(), 1.0F);
    sv::convert({}, ones, values);
  }
  return sv::Array::copy_of(values, device);
}

void run(const char* path, std::int64_t extent) {
  const sv::Device device = sv::devices().back();
  const auto graph = sv::load<sv::Graph>(path, device);
  std::cout << graph.explain();

  std::vector<sv::Array> owned_inputs;
  for (const auto& port : graph.inputs()) owned_inputs.push_back(input_for(port, extent, device));
  const std::vector<sv::View> inputs(owned_inputs.begin(), owned_inputs.end());

  std::vector<sv::Array> owned_outputs;
  for (const sv::Shape& shape : graph.output_shapes(inputs)) {
    owned_outputs.emplace_back(graph.outputs()[owned_outputs.size()].dtype, shape, device);
  }
  const std::vector<sv::View> outputs(owned_outputs.begin(), owned_outputs.end());

  // This workspace also serves every later call with smaller extents.
  const sv::Array workspace(sv::DType::uint8, {std::int64_t(graph.workspace(inputs))}, device);
  const sv::Context context{.device = device, .workspace = workspace.bytes()};
  graph.run(context, inputs, outputs);
  sv::synchronize(context);

  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const sv::Array host = sv::Array::copy_of(outputs[index]);
    std::cout << graph.outputs()[index].name << ": " << host.dtype << ' ' << host.shape;
    if (host.dtype == sv::DType::float32 && host.shape.elements() > 0) {
      std::cout << ", starting with " << host.as<float>()[0];
    }
    std::cout << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) try {
  std::int64_t extent = 4;
  if (count != 2 && !(count == 3 && std::istringstream(arguments[2]) >> extent)) {
    throw std::invalid_argument("usage: run_graph FILE [EXTENT]");
  }
  run(arguments[1], extent);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

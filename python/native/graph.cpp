// `Graph`. Python fills in nodes, and names values by their numbers.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "core/checks.hpp"
#include "formats/quoting.hpp"
#include "graph/state.hpp"

namespace sievelet::python {
namespace {

using graph::Node;
using graph::ValueId;

/// A shape in Python holds extents, symbols, and None.
nb::tuple shape_for_python(const Graph::Dimensions& shape) {
  nb::list axes;
  for (const auto& [extent, symbol] : shape) {
    axes.append(extent >= 0 ? nb::cast(extent) : symbol.empty() ? nb::none() : nb::cast(symbol));
  }
  return nb::tuple(axes);
}

void set_shape(Node& node, const nb::list& axes) {
  for (const nb::handle axis : axes) {
    node.shape.push_back(nb::isinstance<nb::str>(axis)
                             ? Graph::Dimension(nb::cast<std::string>(axis))
                             : Graph::Dimension(nb::cast<int64_t>(axis)));
  }
}

nb::list ports_of(std::span<const Graph::Port> ports) {
  nb::list listed;
  for (const auto& [name, dtype, shape, counts_rows_of] : ports) {
    listed.append(nb::make_tuple(name, shape_for_python(shape), name_of(dtype), counts_rows_of));
  }
  return listed;
}

nb::tuple facts_of_value(const Graph& graph, ValueId value) {
  const graph::ValueFacts& facts = graph.state().definition().at(value);
  return nb::make_tuple(shape_for_python(facts.shape), name_of(facts.dtype), facts.number,
                        facts.scale, facts.zero_point);
}

ValueId add_constant(const Graph& graph, nb::handle framework, nb::handle array) {
  Call call(framework);
  Node node{.op = graph::Operator::constant};
  static_cast<View&>(node.array) = call.view("the constant", array);
  return graph.state().add(std::move(node));
}

void finish(const Graph& graph, const std::vector<std::pair<std::string, ValueId>>& given) {
  std::vector<graph::Output> outputs;
  outputs.reserve(given.size());
  for (const auto& [name, value] : given) outputs.push_back({name, value});
  graph.state().finish(outputs);
}

bool reads_buffer_of(const Graph& graph, const Weight& weight) {
  return graph.state().definition().holds(weight);
}

View view_for(Call& call, const char* role, const Graph::Port& port, nb::handle array,
              bool writes) {
  return graph::on_behalf_of([&] { return join(role, ' ', in_quotes(port.name)); },
                             [&] { return call.view("the array", array, writes); });
}

std::vector<View> input_views(Call& call, const Graph& graph, const nb::list& arrays) {
  std::vector<View> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays) {
    views.push_back(view_for(call, "input", graph.inputs()[views.size()], array, false));
  }
  return views;
}

std::span<std::byte> bytes_of(Call& call, nb::handle workspace, Device device) {
  const View view = call.view("workspace", workspace, true);
  check_array("workspace", view, {DType::uint8}, device);
  if (view.shape.rank() != 1 || (view.shape[0] > 1 && view.strides[0] != 1)) {
    fail("workspace has shape ", view.shape, " and strides ", view.strides,
         "; expected one axis without gaps");
  }
  return {static_cast<std::byte*>(view.data), static_cast<size_t>(view.shape[0])};
}

/// `results` has an array or None for each output; a new array takes the place of each None.
void run(const Graph& graph, nb::handle framework, const nb::list& arrays, const nb::list& results,
         nb::handle workspace, bool fuse) {
  Call call(framework);
  const Device device = graph.device();
  Graph::State::Lease runner(graph.state(), fuse);
  runner->bind(input_views(call, graph, arrays));
  std::vector<View> outputs(results.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (const nb::object given = results[index]; !given.is_none()) {
      outputs[index] = view_for(call, "output", graph.outputs()[index], given, true);
      continue;
    }
    const View& wanted = runner->output(index);
    const auto [array, view] = call.allocate(device, wanted.dtype, wanted.shape);
    results[index] = array;
    outputs[index] = view;
  }
  // Asking for the same size each time lets the framework hand back the same block.
  Context context = call.context(device, workspace.is_none() ? runner->usual_workspace_bytes() : 0);
  if (!workspace.is_none()) context.workspace = bytes_of(call, workspace, device);
  const size_t needed = runner->prepare(outputs, context);
  if (workspace.is_none() && needed > context.workspace.size()) {
    context = call.context(device, needed);
    runner->prepare(outputs, context);
  }
  check_workspace(context.workspace, needed);
  const WithoutGil without_gil;
  runner->launch(context);
}

void bind_node(nb::module_& module) {
  nb::class_<NmsOptions>(module, "NmsOptions")
      .def(
          "__init__",
          [](NmsOptions* self, double iou_threshold, BoxFormat box_format,
             std::optional<double> score_threshold, std::optional<int64_t> top_k) {
            new (self) NmsOptions{iou_threshold, {}, {}, box_format, score_threshold, top_k};
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  nb::class_<OnnxNmsOptions>(module, "OnnxNmsOptions")
      .def(nb::init<int64_t, float, std::optional<float>, bool>(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg());
  nb::class_<Node>(module, "Node")
      .def("__init__",
           [](Node* self, std::string_view op, const std::vector<ValueId>& inputs) {
             new (self) Node{.op = graph::operator_named(op), .inputs = inputs};
           })
      .def_prop_rw(
          "shape", [](const Node& node) { return shape_for_python(node.shape); }, set_shape)
      .def_prop_rw(
          "dtype", [](const Node& node) { return name_of(node.dtype.value_or(DType::float32)); },
          [](Node& node, std::string_view dtype) { node.dtype = dtype_named(dtype); })
      .def_rw("name", &Node::name)
      .def_rw("number", &Node::number)
      .def_rw("weight", &Node::weight)
      .def_rw("activation", &Node::activation)
      .def_rw("low", &Node::low)
      .def_rw("high", &Node::high)
      .def_rw("axes", &Node::axes)
      .def_rw("symmetric", &Node::symmetric)
      .def_rw("axis", &Node::axis)
      .def_rw("begin", &Node::begin)
      .def_rw("end", &Node::end)
      .def_rw("kernel_size", &Node::kernel_size)
      .def_rw("stride", &Node::stride)
      .def_rw("padding", &Node::padding)
      .def_rw("dilation", &Node::dilation)
      .def_rw("ceil_mode", &Node::ceil_mode)
      .def_rw("nms", &Node::nms)
      .def_rw("onnx_nms", &Node::onnx_nms)
      .def_rw("detect", &Node::detect)
      .def_rw("levels", &Node::levels)
      .def_rw("max_out", &Node::max_out);
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_node(module);
  const auto any = nb::arg().none();
  nb::class_<Graph>(module, "Graph")
      .def("__init__",
           [](Graph* self, std::string_view device) { new (self) Graph(device_named(device)); })
      .def_prop_ro("device", [](const Graph& graph) { return join(graph.device()); })
      .def_prop_ro("inputs", [](const Graph& graph) { return ports_of(graph.inputs()); })
      .def_prop_ro("outputs", [](const Graph& graph) { return ports_of(graph.outputs()); })
      .def("add", [](const Graph& graph, const Node& node) { return graph.state().add(node); })
      .def("add_constant", add_constant, any, any)
      .def("add_weight",
           [](const Graph& graph, const Weight& w) { return graph.state().add_weight(w); })
      .def("set_label", [](const Graph& graph, ValueId value,
                           const std::string& label) { graph.state().set_label(value, label); })
      .def("facts", facts_of_value)
      .def("finish", finish)
      .def("reads_buffer_of", reads_buffer_of)
      .def("workspace",
           [](const Graph& graph, nb::handle framework, const nb::list& arrays, bool fuse) {
             Call call(framework);
             return graph.workspace(input_views(call, graph, arrays), fuse);
           })
      .def("explain",
           [](const Graph& graph, nb::handle framework, const nb::list& arrays, bool fuse) {
             Call call(framework);
             return graph.explain(input_views(call, graph, arrays), fuse);
           })
      .def("run", run, any, any, any, any, any);
}

}  // namespace sievelet::python

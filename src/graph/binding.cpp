// The first part of a call: checking its arrays, and settling every shape from the inputs'.
#include <algorithm>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "formats/quoting.hpp"
#include "graph/boxes.hpp"
#include "graph/dimensions.hpp"
#include "graph/images.hpp"
#include "graph/rows.hpp"
#include "graph/runner.hpp"

namespace sievelet::graph {
namespace {

int64_t extent_of(const Binding& binding, std::span<const View> views) {
  return views[binding.input].shape[binding.axis];
}

void check_input(const Definition& definition, const Node& node, const View& given,
                 std::span<const View> views) {
  check_array("the array", given, {node.dtype.value_or(given.dtype)}, definition.device());
  bool fits = given.shape.rank() == std::ssize(node.shape);
  for (int axis = 0; fits && axis < given.shape.rank(); ++axis) {
    const Dimension& declared = node.shape[axis];
    fits = !is_fixed(declared) || declared.extent == given.shape[axis];
    if (declared.symbol.empty()) continue;
    const Binding& first = *definition.binding_of(declared.symbol);
    if (extent_of(first, views) != given.shape[axis]) {
      fail("the array has shape ", given.shape, "; expected ", describe(node.shape), " with ",
           printable(declared.symbol), " = ", extent_of(first, views), ", as in ",
           in_quotes(definition.producer(first.input).name));
    }
  }
  if (!fits) fail("the array has shape ", given.shape, "; expected ", describe(node.shape));
}

Shape reshaped(const Definition& definition, ValueId result, std::span<const View> views) {
  const Node& node = definition.producer(result);
  const Shape& source = views[node.inputs[0]].shape;
  Shape shape;
  int open = -1;
  for (const Dimension& axis : node.shape) {
    if (is_unknown(axis)) open = shape.rank();
    shape.push_back(is_fixed(axis)     ? axis.extent
                    : is_unknown(axis) ? 1
                                       : extent_of(*definition.binding_of(axis.symbol), views));
  }
  if (open >= 0 && shape.elements() > 0) {
    shape[open] = source.elements() / shape.elements();
  } else if (open >= 0) {  // an empty array does not tell, but the symbols may
    const Dimension& known = definition[result].shape[open];
    shape[open] = known.symbol.empty() ? std::max<int64_t>(known.extent, 0)
                                       : extent_of(*definition.binding_of(known.symbol), views);
  }
  if (shape.elements() != source.elements()) {
    fail("x has shape ", source, "; expected one that can be reshaped to ", describe(node.shape));
  }
  return shape;
}

}  // namespace

void settle_shapes(const Definition& definition, int index, std::span<View> views) {
  const Node& node = definition.nodes()[index];
  const ValueId first = definition.first_result(index);
  const std::span<View> results = views.subspan(first, definition.first_result(index + 1) - first);
  const Shape& x = views[node.inputs[0]].shape;
  Shape& shape = results[0].shape;
  if (selects_boxes(node.op)) return BoxCall(node, views).set_shapes(results);
  shape = x;
  if (is_binary(node.op)) {
    const Shape& other = views[node.inputs[1]].shape;
    const auto together = sievelet::broadcast(x, other);
    if (!together) fail("a has shape ", x, " and b ", other, "; expected shapes that broadcast");
    shape = *together;
  } else if (node.op == Operator::linear) {
    shape[-1] = definition.weights()[node.weight].shape()[0];
  } else if (node.op == Operator::quantize || node.op == Operator::quantized) {
    check_broadcasts_to("scale", views[node.inputs[1]].shape, x);
    check_broadcasts_to("zero_point", views[node.inputs[2]].shape, x);
  } else if (node.op == Operator::quantize_dynamic && !node.axes.empty()) {
    Shape& groups = results[1].shape = x;
    for (int axis = 0; axis < x.rank(); ++axis) groups[axis] = 1;
    for (const int axis : node.axes) groups[axis] = x[axis];
    if (!node.symmetric) results[2].shape = groups;
  } else if (makes_images(node.op)) {
    shape = image_shape(definition, node, x);
  } else if (is_norm(node.op)) {
    for (size_t input = 1; input < norm_inputs.size(); ++input) {
      const ValueId value = node.inputs[input];
      if (value != none) check_broadcasts_to(norm_inputs.at(input), views[value].shape, x);
    }
  } else if (node.op == Operator::reshape) {
    shape = reshaped(definition, first, views);
  } else if (node.op == Operator::slice) {
    if (node.end > x[node.axis]) {
      fail("x has shape ", x, "; expected at least ", node.end, " along axis ", node.axis);
    }
    shape[node.axis] = node.end - node.begin;
  }
}

void Runner::bind(std::span<const View> inputs) {
  const std::vector<ValueId>& values = definition_.inputs();
  if (inputs.size() != values.size()) {
    fail("there are ", inputs.size(), " inputs; expected the graph's ", values.size());
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    const ValueId value = values[index];
    views_[value] = inputs[index];
    on_behalf_of(definition_, definition_[value].node, [&] {
      check_input(definition_, definition_.producer(value), inputs[index], views_);
    });
  }
  for (const int node : schedule_.nodes) {
    if (definition_.nodes()[node].inputs.empty()) continue;
    on_behalf_of(definition_, node, [&] { settle_shapes(definition_, node, views_); });
  }
  for (const Kernel& kernel : schedule_.kernels) {
    if (kernel.rows && kernel.rows->quantizes_for_products)
      settle_temporaries(*kernel.rows, views_);
  }
}

void Runner::check_outputs(std::span<const View> outputs, std::span<std::byte> workspace) {
  if (outputs.size() != outputs_.size()) {
    fail("there are ", outputs.size(), " outputs; expected the graph's ", outputs_.size());
  }
  const View scratch(workspace.data(), DType::uint8, {std::ssize(workspace)});
  for (const ValueId input : definition_.inputs()) {
    on_behalf_of(definition_, definition_[input].node, [&] {
      if (views_[input].data == nullptr && views_[input].shape.elements() > 0) {
        fail("the array has a null pointer; expected memory for ", views_[input].shape);
      }
      check_apart("the workspace", scratch, views_[input], false);
    });
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    const View& given = outputs[index];
    const auto name = [&] { return "output " + in_quotes(outputs_[index].name); };
    on_behalf_of(name, [&] {
      check_output("out", given, {output(index).dtype}, definition_.device(), output(index).shape);
      check_apart("the workspace", scratch, given, false);
    });
  }
  check_overlaps(outputs);
}

// Sorting by address leaves only those arrays to compare whose ranges meet. These may still be
// separate, as columns of one matrix are.
void Runner::check_overlaps(std::span<const View> outputs) {
  const auto range_of = [](const View& view, size_t index) {
    const Reach reach = reach_of(view);
    const auto start = reinterpret_cast<std::intptr_t>(view.data);
    return AddressRange{start + reach.begin, start + reach.end, index};
  };
  input_ranges_.clear();
  output_ranges_.clear();
  for (const ValueId input : definition_.inputs()) {
    input_ranges_.push_back(range_of(views_[input], input));
  }
  for (const View& given : outputs)
    output_ranges_.push_back(range_of(given, output_ranges_.size()));
  std::ranges::sort(input_ranges_, {}, &AddressRange::begin);
  std::ranges::sort(output_ranges_, {}, &AddressRange::begin);

  const auto starting_in = [](const AddressRange& range, std::span<const AddressRange> sorted) {
    return std::span(std::ranges::lower_bound(sorted, range.begin, {}, &AddressRange::begin),
                     std::ranges::lower_bound(sorted, range.end, {}, &AddressRange::begin));
  };
  const auto check = [&](const char* role, const View& other, size_t index) {
    on_behalf_of([&] { return "output " + in_quotes(outputs_[index].name); },
                 [&] { check_apart(role, other, outputs[index], false); });
  };
  for (const AddressRange& input : input_ranges_) {
    for (const AddressRange& output : starting_in(input, output_ranges_)) {
      check("an input", views_[input.index], output.index);
    }
  }
  for (const AddressRange& output : output_ranges_) {
    for (const AddressRange& input : starting_in(output, input_ranges_)) {
      check("an input", views_[input.index], output.index);
    }
    for (const AddressRange& other : starting_in(output, output_ranges_)) {
      const auto [earlier, later] = std::minmax(output.index, other.index);
      if (earlier != later) check("an output", outputs[earlier], later);
    }
  }
}

}  // namespace sievelet::graph

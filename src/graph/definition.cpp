#include "graph/definition.hpp"

#include <algorithm>
#include <array>

#include "core/errors.hpp"
#include "device/facts.hpp"
#include "formats/quoting.hpp"
#include "graph/dimensions.hpp"

namespace sievelet::graph {
namespace {

constexpr auto operator_names = std::to_array<std::string_view>({
    "input",
    "constant",
    "number",
    "linear",
    "add",
    "sub",
    "mul",
    "div",
    "minimum",
    "maximum",
    "activate",
    "leaky_relu",
    "clamp",
    "lookup",
    "convert",
    "quantize",
    "quantize_dynamic",
    "quantized",
    "softmax",
    "reshape",
    "slice",
    "layer_norm",
    "rms_norm",
    "conv2d",
    "max_pool2d",
    "global_average_pool",
    "nms",
    "onnx_nms",
    "detect",
});
static_assert(operator_names.size() == static_cast<size_t>(Operator::detect) + 1);

constexpr auto activation_names =
    std::to_array<std::string_view>({"relu", "silu", "sigmoid", "tanh", "gelu", "gelu_tanh"});

std::string title_of(const Node& node) {
  const auto activation = static_cast<size_t>(node.activation);
  const bool activates = node.op == Operator::activate && activation < activation_names.size();
  const std::string& label = node.op == Operator::input ? node.name : node.label;
  return join(activates ? activation_names.at(activation) : name_of(node.op),
              label.empty() ? "" : ' ' + in_quotes(label));
}

}  // namespace

std::string_view name_of(Operator op) { return operator_names.at(static_cast<size_t>(op)); }

Operator operator_named(std::string_view name) {
  const auto* found = std::ranges::find(operator_names, name);
  if (found == operator_names.end()) {
    fail("operator is ", in_quotes(name), "; expected one that version ", version(), " knows");
  }
  return static_cast<Operator>(found - operator_names.begin());
}

Definition::Definition(Device device) : device_(device) { facts_of(device); }

ValueId Definition::add(Node node) {
  const ValueId first = first_results_.back();
  values_.resize(first);  // a schedule that failed may have left temporaries
  std::vector<ValueFacts> results =
      on_behalf_of([&] { return title_of(node); }, [&] { return results_of(*this, node); });
  if (node.op == Operator::input) add_input(node, first);
  if (node.op == Operator::constant) node.array = Array::copy_of(node.array, device_);
  for (ValueFacts& result : results) {
    result.node = static_cast<int>(nodes_.size());
    values_.push_back(std::move(result));
  }
  nodes_.push_back(std::move(node));
  first_results_.push_back(static_cast<ValueId>(values_.size()));
  return first;
}

ValueId Definition::add_temporary(ValueFacts facts) {
  values_.push_back(std::move(facts));
  return static_cast<ValueId>(values_.size() - 1);
}

void Definition::add_input(const Node& node, ValueId value) {
  if (!input_names_.insert(node.name).second) {
    fail("two inputs are named ", in_quotes(node.name), "; expected a name for each");
  }
  inputs_.push_back(value);
  for (int axis = 0; axis < std::ssize(node.shape); ++axis) {
    const std::string& symbol = node.shape[axis].symbol;
    if (!symbol.empty()) symbols_.try_emplace(symbol, Binding{value, axis});
  }
}

int Definition::add_weight(const Weight& weight) {
  if (weight.device() != device_) {
    fail("w is on ", weight.device(), "; expected it on the graph's device, ", device_);
  }
  if (weight.has_gate()) {
    fail("w was packed with a gate; expected a linear node for each projection, which the graph ",
         "joins");
  }
  const auto [known, is_new] = weight_indices_.try_emplace(&weight.packed(), weights_.size());
  if (is_new) weights_.push_back(weight);
  return known->second;
}

void Definition::replace_weight(int index, const Weight& weight) {
  weight_indices_.erase(&weights_[index].packed());
  weight_indices_.emplace(&weight.packed(), index);
  weights_[index] = weight;
}

void Definition::set_label(ValueId value, const std::string& label) {
  nodes_[at(value).node].label = label;
}

const ValueFacts& Definition::at(ValueId value) const {
  if (value < 0 || value >= std::ssize(values_)) {
    fail("value ", value, " does not exist; expected one of the ", values_.size(), " so far");
  }
  return values_[value];
}

const Binding* Definition::binding_of(const std::string& symbol) const {
  const auto found = symbols_.find(symbol);
  return found == symbols_.end() ? nullptr : &found->second;
}

std::string Definition::describe(int node) const {
  return join('%', first_result(node), ' ', title_of(nodes_[node]));
}

}  // namespace sievelet::graph

// A graph's nodes, each checked as it is added, and what is known of their results before a call.
#pragma once

#include <map>
#include <set>

#include "core/errors.hpp"
#include "graph/node.hpp"

namespace sievelet::graph {

struct ValueFacts {
  int node = 0;
  DType dtype = DType::float32;
  Dimensions shape = {};
  std::optional<double> number = {};  ///< in place of an array
  /// Bytes without these stand for themselves.
  ValueId scale = none;
  ValueId zero_point = none;
};

/// The first axis of an input that bears a symbol.
struct Binding {
  ValueId input;
  int axis;
};

class Definition {
 public:
  explicit Definition(Device device);

  /// Checks the node, and returns its first result. A node that is refused changes nothing.
  ValueId add(Node node);
  /// A value that only a schedule knows of. These come after all the nodes' results.
  ValueId add_temporary(ValueFacts facts);
  /// The index for `Node::weight`, which is the same each time for one weight.
  int add_weight(const Weight& weight);
  /// For one with the same values.
  void replace_weight(int index, const Weight& weight);
  void set_label(ValueId value, const std::string& label);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<Weight>& weights() const { return weights_; }
  [[nodiscard]] bool holds(const Weight& w) const { return weight_indices_.contains(&w.packed()); }
  [[nodiscard]] const std::vector<ValueFacts>& values() const { return values_; }
  [[nodiscard]] const std::vector<ValueId>& inputs() const { return inputs_; }

  [[nodiscard]] const ValueFacts& operator[](ValueId value) const { return values_[value]; }
  /// As `[]`, for a value that may not exist.
  [[nodiscard]] const ValueFacts& at(ValueId value) const;
  [[nodiscard]] const Node& producer(ValueId value) const { return nodes_[values_[value].node]; }
  /// A node's results run from its first up to the next node's.
  [[nodiscard]] ValueId first_result(int node) const { return first_results_[node]; }
  [[nodiscard]] const Binding* binding_of(const std::string& symbol) const;

  /// Such as `%7 gelu "fc1"`, where 7 is the node's first result.
  [[nodiscard]] std::string describe(int node) const;

 private:
  void add_input(const Node& node, ValueId value);

  Device device_;
  std::vector<Node> nodes_;
  std::vector<Weight> weights_;
  std::map<const Weight::Packed*, int> weight_indices_;
  std::vector<ValueFacts> values_;
  std::vector<ValueId> first_results_ = {0};
  std::vector<ValueId> inputs_;
  std::map<std::string, Binding> symbols_;
  std::set<std::string> input_names_;
};

/// Runs `body`, and puts `name()` in front of its errors. Calls that succeed pay for no name.
template <std::invocable Name, class Body>
auto on_behalf_of(Name name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.kind(), join(name(), ": ", error.what()));
  }
}

template <class Body>
auto on_behalf_of(const Definition& definition, int node, Body body) {
  return on_behalf_of([&] { return definition.describe(node); }, body);
}

/// Checks a node against those before it, and works out its results.
std::vector<ValueFacts> results_of(const Definition& definition, const Node& node);

}  // namespace sievelet::graph

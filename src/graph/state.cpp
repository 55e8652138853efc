#include "graph/state.hpp"
#include "formats/quoting.hpp"

namespace sievelet {

using graph::ValueId;

void Graph::State::check_open() const {
  if (is_finished()) fail("the graph has its outputs; expected every change before set_outputs");
}

ValueId Graph::State::add(graph::Node node) {
  check_open();
  const ValueId value = definition_.add(std::move(node));
  if (const graph::Node& added = definition_.producer(value); added.op == graph::Operator::input) {
    input_ports_.push_back({added.name, definition_[value].dtype, added.shape});
  }
  return value;
}

int Graph::State::add_weight(const Weight& weight) {
  check_open();
  return definition_.add_weight(weight);
}

void Graph::State::set_label(ValueId value, const std::string& label) {
  check_open();
  definition_.set_label(value, label);
}

void Graph::State::finish(const std::vector<graph::Output>& declared) {
  check_open();
  if (input_ports_.empty()) fail("the graph has no input; expected at least one");
  if (declared.empty()) fail("outputs is empty; expected at least one");
  std::vector<graph::Output> outputs = declared;
  std::vector<Port> ports;
  std::vector<ValueId> values;
  std::set<std::string> names;
  for (const auto& [name, value] : declared) {
    const graph::ValueFacts& facts = definition_.at(value);
    if (facts.number) fail_type("output ", in_quotes(name), " is a number; expected an array");
    if (!names.insert(name).second) {
      fail("two outputs are named ", in_quotes(name), "; expected a name for each");
    }
    ports.push_back({name, facts.dtype, facts.shape});
    values.push_back(value);
  }
  const std::set<ValueId> declared_values(values.begin(), values.end());
  for (size_t index = 0; index < declared.size(); ++index) {
    const ValueId rows = declared[index].value;
    const bool is_selection = definition_.producer(rows).op == graph::Operator::onnx_nms &&
                              rows == definition_.first_result(definition_[rows].node);
    if (!is_selection || declared_values.contains(rows + 1)) continue;
    std::string name = declared[index].name + ".count";
    while (!names.insert(name).second) name += '_';
    outputs.push_back({name, rows + 1});
    ports.push_back({name, DType::int64, {}, index});
    values.push_back(rows + 1);
  }
  // Fusing comes first, since it may replace weights.
  schedules_[1] = make_schedule(definition_, values, true);
  schedules_[0] = make_schedule(definition_, values, false);
  declared_ = declared;
  outputs_ = std::move(outputs);
  output_ports_ = std::move(ports);
}

const graph::Schedule& Graph::State::schedule(bool fuse) const {
  if (!is_finished()) fail("the graph has no outputs; expected a call of set_outputs first");
  return schedules_[fuse];
}

Graph::State::Lease::Lease(State& state, bool fuse) : state_(state), fuse_(fuse) {
  const graph::Schedule& schedule = state.schedule(fuse);
  const std::scoped_lock lock(state.mutex_);
  std::list<graph::Runner>& idle = state.idle_[fuse];
  if (idle.empty()) idle.emplace_back(state.definition_, schedule, state.outputs_);
  runner_.splice(runner_.end(), idle, idle.begin());
}

Graph::State::Lease::~Lease() {
  const std::scoped_lock lock(state_.mutex_);
  state_.idle_[fuse_].splice(state_.idle_[fuse_].begin(), runner_);
}

void check_workspace(std::span<std::byte> workspace, size_t needed) {
  if (workspace.size() < needed) {
    fail("workspace has ", workspace.size(), " bytes; this call needs ", needed);
  }
}

}  // namespace sievelet

// The fusion pass. A step joins the kernel that makes one of its inputs, if nothing else reads that
// input. The kernel then moves to the step's place in the order; since nobody in between can want
// its result, no cycle can arise.
#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "graph/dimensions.hpp"
#include "graph/gates.hpp"
#include "graph/images.hpp"
#include "graph/rows.hpp"
#include "graph/schedule.hpp"
#include "ops/weight.hpp"

namespace sievelet::graph {
namespace {

using Step = Epilogue::Step;

static_assert(static_cast<int>(Step::Kind::clamp) - static_cast<int>(Step::Kind::add) ==
                  static_cast<int>(Operator::clamp) - static_cast<int>(Operator::add),
              "steps and operators run in the same order");

/// A step, and the values behind its operand.
struct Link {
  Step step;
  Parts parts = {};
};

class Fusion {
 public:
  Fusion(Definition& definition, std::span<const ValueId> outputs, bool fuse)
      : definition_(definition),
        gates_(definition),
        fuse_(fuse),
        readers_(definition.values().size()),
        is_output_(definition.values().size()),
        kernel_of_(definition.values().size(), -1),
        kernels_(definition.nodes().size()) {
    for (const Node& node : definition.nodes()) inputs_.push_back(node.inputs);
    for (const ValueId output : outputs) is_output_[output] = true;
  }

  Schedule schedule() {
    Schedule schedule{.nodes = find_readers()};
    if (fuse_) skip_conversions(schedule.nodes);
    for (const int node : find_readers()) add(node);
    for (std::optional<Kernel>& kernel : kernels_) {
      if (kernel && fuse_) choose_layout(*kernel);
    }
    for (std::optional<Kernel>& kernel : kernels_) {
      if (!kernel) continue;
      if (kernel->weight && !kernel->weight->has_gate()) kernel->weight = weight_of(*kernel);
      list_stored(*kernel);
      schedule.kernels.push_back(std::move(*kernel));
    }
    return schedule;
  }

 private:
  [[nodiscard]] const Node& node_at(int node) const { return definition_.nodes()[node]; }
  [[nodiscard]] const Node& head_of(const Kernel& kernel) const { return node_at(kernel.nodes[0]); }
  [[nodiscard]] const Weight& weight_of(const Kernel& kernel) const {
    return definition_.weights()[head_of(kernel).weight];
  }

  void list_stored(Kernel& kernel) const {
    if (is_view(head_of(kernel).op)) return;
    const ValueId end = definition_.first_result(kernel.nodes.back() + 1);
    for (ValueId value = kernel.result; value < end; ++value) {
      if (!definition_[value].number) kernel.stored.push_back(value);
    }
  }

  /// Returns the nodes that an output depends on.
  std::vector<int> find_readers() {
    std::ranges::fill(readers_, std::vector<int>());
    std::vector<int> live;
    for (int node = static_cast<int>(inputs_.size()) - 1; node >= 0; --node) {
      bool is_wanted = false;
      for (ValueId result = definition_.first_result(node);
           result < definition_.first_result(node + 1); ++result) {
        is_wanted = is_wanted || is_output_[result] || !readers_[result].empty();
      }
      if (!is_wanted) continue;
      live.push_back(node);
      for_each_read(definition_, inputs_[node],
                    [&](ValueId value) { readers_[value].push_back(node); });
    }
    std::ranges::reverse(live);
    return live;
  }

  /// Steps read quantized values themselves, so a dequantizing that only they read need not run.
  void skip_conversions(const std::vector<int>& nodes) {
    for (const int node : nodes) {
      const ValueId floats = definition_.first_result(node);
      if (node_at(node).op != Operator::convert || is_output_[floats]) continue;
      const ValueId bytes = inputs_[node][0];
      const auto is_operand_of = [&](int reader) {
        const Operator op = node_at(reader).op;
        const auto places = std::span(inputs_[reader]).first(is_step(op) ? 1 + is_binary(op) : 0);
        const auto [first, last] = std::equal_range(readers_[floats].begin(),
                                                    readers_[floats].end(), reader, std::greater());
        return std::ranges::count(places, floats) == last - first;
      };
      if (!is_byte(definition_[bytes].dtype) ||
          !std::ranges::all_of(readers_[floats], is_operand_of)) {
        continue;
      }
      for (const int reader : readers_[floats]) {
        std::ranges::replace(inputs_[reader], floats, bytes);
      }
    }
  }

  /// What the join rule is told of a value.
  [[nodiscard]] Parameter stand_in(ValueId value, double otherwise) const {
    if (value == none) return otherwise;
    const ValueFacts& facts = definition_[value];
    if (facts.number) return *facts.number;
    return View(nullptr, facts.dtype, assuming(facts.shape, 1));
  }

  /// The step that a node adds to a kernel whose running value is its input `place`.
  [[nodiscard]] std::optional<Link> link_for(const Kernel& kernel, int index, int place) const {
    const Node& node = node_at(index);
    const std::vector<ValueId>& inputs = inputs_[index];
    Link link{{.side = place == 0 ? Epilogue::Side::right : Epilogue::Side::left,
               .activation = node.activation,
               .low = node.op == Operator::clamp ? node.low : static_cast<float>(node.number),
               .high = node.high}};
    if (node.op == Operator::convert) {
      // Storing converts. But a chain that ends in `quantize` would give bytes.
      const auto steps = kernel.epilogue.steps();
      if (steps.empty() || steps.back().kind != Step::Kind::quantize) return std::nullopt;
      return Link{{.kind = Step::Kind::mul, .operand = 1.0}};
    }
    if (node.op == Operator::lookup) {
      const void* table = definition_.producer(inputs[1]).array.data;
      return Link{
          {.kind = Step::Kind::lookup, .low = node.low, .table = static_cast<const float*>(table)}};
    }
    if (node.op == Operator::quantize) {
      link.step.kind = Step::Kind::quantize;
      link.step.dtype = definition_[definition_.first_result(index)].dtype;
      link.parts = {none, inputs[1], inputs[2]};
    } else {
      link.step.kind = Step::Kind(static_cast<int>(node.op) - static_cast<int>(Operator::add));
      if (is_binary(node.op)) link.parts = parts_of(definition_, inputs[1 - place]);
    }
    link.step.operand.values = stand_in(link.parts.values, 0);
    link.step.operand.scale = stand_in(link.parts.scale, 1);
    link.step.operand.zero_point = stand_in(link.parts.zero_point, 0);
    return link;
  }

  /// Why the kernel that makes `value` must store it, if it must.
  [[nodiscard]] std::optional<std::string> reason_to_store(ValueId value) const {
    if (!fuse_) return "fusion is off";
    if (is_output_[value]) return join('%', value, " is an output");
    const std::vector<int>& readers = readers_[value];
    if (readers.size() == 1) return std::nullopt;
    if (readers.front() == readers.back()) return join("it reads %", value, " twice");
    return join('%', value, " has another reader");
  }

  [[nodiscard]] std::string refusal(ValueId value, const std::string& reason) const {
    return join("does not join ", definition_.describe(definition_[value].node), ": ", reason);
  }

  /// The product or pass that ends in `value`.
  Kernel* chain_of(ValueId value) {
    if (kernel_of_[value] < 0) return nullptr;
    Kernel& kernel = *kernels_[kernel_of_[value]];
    return kernel.weight || is_step(head_of(kernel).op) ? &kernel : nullptr;
  }

  [[nodiscard]] bool is_bias(const Kernel& kernel, int node, int place) const {
    if (node_at(node).op != Operator::add || !kernel.weight || kernel.bias != none ||
        !kernel.operands.empty()) {
      return false;
    }
    const ValueFacts& operand = definition_[inputs_[node][1 - place]];
    if (is_byte(operand.dtype)) return false;
    const int64_t features = kernel.weight->shape()[0];
    if (head_of(kernel).op == Operator::linear) return operand.shape == Dimensions{features};
    return operand.shape == Dimensions{features, 1, 1} ||
           operand.shape == Dimensions{1, features, 1, 1};
  }

  /// Makes `node` the kernel's last.
  void finish_with(Kernel kernel, int node, const std::optional<Link>& link = {}) {
    if (link) {
      kernel.epilogue = kernel.epilogue.then(link->step);
      kernel.operands.push_back(link->parts);
    }
    if (kernel.result != none) {
      kernels_[std::exchange(kernel_of_[kernel.result], -1)].reset();
      kernel.may_enlarge |= link && enlarges(definition_[kernel.result].shape, link->parts.values);
    }
    kernel.nodes.push_back(node);
    kernel.result = definition_.first_result(node);
    kernel_of_[kernel.result] = node;
    kernels_[node] = std::move(kernel);
  }

  [[nodiscard]] bool enlarges(const Dimensions& shape, ValueId operand) const {
    if (operand == none) return false;
    const Dimensions& other = definition_[operand].shape;
    const auto fits = [](const Dimension& theirs, const Dimension& ours) {
      return theirs.extent == 1 || ours.extent > 1 || (theirs == ours && !is_unknown(ours));
    };
    return other.size() > shape.size() ||
           !std::equal(other.rbegin(), other.rend(), shape.rbegin(), fits);
  }

  /// Joins `activation(linear(x)) * linear(x)` into one product.
  bool join_gate(int node, int place, std::vector<std::string>& notes) {
    if (node_at(node).op != Operator::mul) return false;
    const ValueId factor = inputs_[node][1 - place];
    const Kernel* up = chain_of(inputs_[node][place]);
    const Kernel* gate = chain_of(factor);
    if (gate == nullptr || head_of(*up).op != Operator::linear ||
        head_of(*gate).op != Operator::linear || up->x.values != gate->x.values ||
        !up->operands.empty() || gate->operands.size() != 1 ||
        gate->epilogue.steps()[0].kind != Step::Kind::activate) {
      return false;
    }
    const int weights[] = {head_of(*up).weight, head_of(*gate).weight};
    auto reason = reason_to_store(factor);
    if (!reason) reason = gates_.refusal(weights[0], weights[1]);
    if (reason) {
      notes.push_back("the gate is a kernel of its own: " + *reason);
      return false;
    }
    Kernel both = *up;
    both.weight = gates_.joined(weights[0], weights[1]);
    both.nodes.insert(both.nodes.end(), gate->nodes.begin(), gate->nodes.end());
    const Link link{{.kind = Step::Kind::gate, .activation = gate->epilogue.steps()[0].activation},
                    {gate->bias}};
    kernels_[std::exchange(kernel_of_[factor], -1)].reset();
    finish_with(std::move(both), node, link);
    return true;
  }

  /// The inputs that could be a step's running value, the best first: a product before a pass, one
  /// that a gate could join before others, and then the later.
  std::vector<int> places_for(int node) {
    if (!is_binary(node_at(node).op)) return {0};
    const auto merit = [&](int place) {
      const ValueId value = inputs_[node][place];
      const Kernel* kernel = chain_of(value);
      const bool multiplies = kernel != nullptr && kernel->weight;
      return std::tuple(!definition_[value].number, multiplies,
                        multiplies && kernel->operands.empty(), value);
    };
    return merit(1) > merit(0) ? std::vector{1, 0} : std::vector{0, 1};
  }

  void add_step(int node) {
    const auto rank = static_cast<int>(definition_[definition_.first_result(node)].shape.size());
    const std::vector<int> places = places_for(node);
    std::vector<std::string> refusals;
    for (const int place : places) {
      const ValueId value = inputs_[node][place];
      if (kernel_of_[value] < 0) continue;
      Kernel* kernel = chain_of(value);
      auto reason = kernel == nullptr ? "that has no epilogue" : reason_to_store(value);
      std::vector<std::string> notes;
      if (!reason && join_gate(node, place, notes)) return;
      const bool as_bias = !reason && is_bias(*kernel, node, place);
      const auto link = reason || as_bias ? std::nullopt : link_for(*kernel, node, place);
      if (link) reason = kernel->epilogue.refusal(link->step, rank);
      if (!reason) {
        kernel->notes.insert(kernel->notes.end(), notes.begin(), notes.end());
        if (as_bias) kernel->bias = inputs_[node][1 - place];
        return finish_with(std::move(*kernel), node, link);
      }
      refusals.push_back(refusal(value, *reason));
    }
    refusals.erase(std::unique(refusals.begin(), refusals.end()), refusals.end());
    const Kernel pass{.x = parts_of(definition_, inputs_[node][places[0]]),
                      .notes = fuse_ ? refusals : std::vector<std::string>()};
    finish_with(pass, node, link_for(pass, node, places[0]));
  }

  void add(int index) {
    const Node& node = node_at(index);
    if (is_step(node.op)) return add_step(index);
    if (node.inputs.empty()) return;
    Kernel kernel{.x = parts_of(definition_, node.inputs[0])};
    if (is_product(node.op)) {
      kernel.weight = definition_.weights()[node.weight];
      kernel.bias = node.inputs[1];
    }
    if (is_norm(node.op)) kernel.rows = Rows{index, definition_.first_result(index)};
    const bool reduces = node.op == Operator::quantize_dynamic || node.op == Operator::softmax;
    if (fuse_ && reduces && chain_of(node.inputs[0]) != nullptr) {
      kernel.notes = {refusal(node.inputs[0], "it must see all of its input first")};
    }
    finish_with(std::move(kernel), index);
  }

  void choose_layout(Kernel& kernel) const {
    const auto prefers = [&](const Node& node) {
      return node.op == Operator::linear &&
             definition_.weights()[node.weight].packed().prefers_feature_major();
    };
    const auto reads_as_x = [&](int reader) {
      return prefers(node_at(reader)) && inputs_[reader][0] == kernel.result;
    };
    kernel.feature_major = prefers(head_of(kernel)) && !kernel.may_enlarge &&
                           definition_[kernel.result].shape.size() >= 2 &&
                           !is_output_[kernel.result] &&
                           std::ranges::all_of(readers_[kernel.result], reads_as_x);
  }

  Definition& definition_;
  GatedWeights gates_;
  bool fuse_;
  std::vector<std::vector<ValueId>> inputs_;  ///< of each node, past the skipped conversions
  std::vector<std::vector<int>> readers_;     ///< of each value, once for each time; last first
  std::vector<bool> is_output_;
  std::vector<int> kernel_of_;                  ///< for each value that ends a kernel
  std::vector<std::optional<Kernel>> kernels_;  ///< each at the index of its last node
};

}  // namespace

Schedule make_schedule(Definition& definition, std::span<const ValueId> outputs, bool fuse) {
  Schedule schedule = Fusion(definition, outputs, fuse).schedule();
  if (fuse) {
    fuse_rows(definition, outputs, schedule.kernels);
    fuse_images(definition, outputs, schedule.kernels);
  }
  assign_buffers(definition, outputs, schedule);
  return schedule;
}

}  // namespace sievelet::graph

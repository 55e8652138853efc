// Which of the workspace's buffers each result lies in.
#include <algorithm>

#include "core/program.hpp"
#include "graph/schedule.hpp"

namespace sievelet::graph {
namespace {

template <class Visit>
void for_each_read(const Definition& definition, const Kernel& kernel, Visit visit) {
  const Node& head = definition.nodes()[kernel.nodes[0]];
  if (!kernel.weight && !is_step(head.op)) {
    return graph::for_each_read(definition, head.inputs, visit);
  }
  std::vector<Parts> reads = kernel.operands;
  reads.insert(reads.end(), {kernel.x, {kernel.bias}});
  for (const auto& [values, scale, zero_point] : reads) {
    for (const ValueId part : {values, scale, zero_point}) {
      if (part != none) visit(part);
    }
  }
}

/// An output is written in place if it is a kernel's result, or has all the elements of one.
void place_outputs(const Definition& definition, std::span<const ValueId> outputs,
                   std::vector<Home>& homes) {
  for (int output = 0; output < std::ssize(outputs); ++output) {
    ValueId value = outputs[output];
    while (is_view(definition.producer(value).op) &&
           definition.producer(value).op != Operator::slice) {
      value = definition.producer(value).inputs[0];
    }
    const bool is_made = !definition.producer(value).inputs.empty() && homes[value].root == value;
    if (is_made && (homes[value].output < 0 || value == outputs[output])) {
      homes[value].output = output;
    }
  }
}

/// A reshape would have to copy padded rows, and narrow ones would grow by too much.
void choose_padding(const Definition& definition, Schedule& schedule) {
  for (const Kernel& kernel : schedule.kernels) {
    Home& home = schedule.homes[schedule.homes[kernel.result].root];
    if (definition.producer(kernel.result).op == Operator::reshape) home.pads_rows = false;
    if (!kernel.weight || kernel.feature_major) continue;
    home.pads_rows = home.output < 0 && kernel.weight->shape()[0] > piece;
  }
}

}  // namespace

void assign_homes(const Definition& definition, std::span<const ValueId> outputs,
                  Schedule& schedule) {
  std::vector<Home>& homes = schedule.homes;
  for (ValueId value = 0; value < std::ssize(definition.values()); ++value) {
    const Node& node = definition.producer(value);
    homes.push_back({is_view(node.op) ? homes[node.inputs[0]].root : value});
  }
  place_outputs(definition, outputs, homes);
  choose_padding(definition, schedule);

  const size_t end = schedule.kernels.size();
  std::vector<size_t> last_read(homes.size());
  for (size_t time = 0; time < end; ++time) {
    for_each_read(definition, schedule.kernels[time],
                  [&](ValueId value) { last_read[homes[value].root] = time; });
  }
  for (const ValueId output : outputs) last_read[homes[output].root] = end;

  std::vector<ValueId> tenants;  // the latest of each buffer
  std::vector<size_t> leases;
  for (size_t time = 0; time < end; ++time) {
    const Kernel& kernel = schedule.kernels[time];
    for (ValueId value = kernel.result; value < definition.first_result(kernel.nodes.back() + 1);
         ++value) {
      const ValueFacts& facts = definition[value];
      const Home& home = homes[value];
      if (home.root != value || facts.number) continue;
      if (home.output >= 0 && outputs[home.output] == value) continue;
      // A buffer is as large as its largest tenant, so one that held the like is the best.
      size_t best = tenants.size();
      for (size_t buffer = 0; buffer < tenants.size(); ++buffer) {
        const ValueFacts& tenant = definition[tenants[buffer]];
        const bool is_like = tenant.dtype == facts.dtype && tenant.shape == facts.shape;
        if (leases[buffer] < time && (is_like || best == tenants.size())) best = buffer;
      }
      tenants.resize(std::max(tenants.size(), best + 1));
      leases.resize(tenants.size());
      tenants[best] = value;
      leases[best] = std::max(last_read[value], time);
      homes[value].buffer = static_cast<int>(best);
    }
  }
  schedule.buffers = static_cast<int>(tenants.size());
}

}  // namespace sievelet::graph

// Which kernels make and read each value, for the passes that join whole kernels.
#pragma once

#include <algorithm>

#include "core/numbers.hpp"
#include "graph/schedule.hpp"

namespace sievelet::graph {

/// A pass clears the nodes of a kernel that another has taken over, and ends with `drop_joined`.
class Uses {
 public:
  Uses(const Definition& definition, std::span<const ValueId> outputs, std::vector<Kernel>& kernels)
      : definition_(definition),
        readers_(definition.values().size()),
        makers_(definition.values().size()) {
    for (Kernel& kernel : kernels) {
      makers_[kernel.result] = &kernel;
      for_each_read(definition, kernel, [&](ValueId value) { readers_[value].push_back(&kernel); });
    }
    for (const ValueId output : outputs) readers_[output].push_back(nullptr);
  }

  /// In order, and once for each time. Null stands for an output.
  [[nodiscard]] const std::vector<Kernel*>& readers(ValueId value) const { return readers_[value]; }
  /// Null where it is no kernel's `result`.
  [[nodiscard]] Kernel* maker(ValueId value) const { return makers_[value]; }

  [[nodiscard]] bool runs(const Kernel* kernel, std::initializer_list<Operator> ops) const {
    const auto op_of = [this](int node) { return definition_.nodes()[node].op; };
    return kernel != nullptr && std::ranges::equal(kernel->nodes, ops, {}, op_of);
  }

  /// Whether a kernel does nothing but quantize floats, with numbers as its parameters.
  [[nodiscard]] bool quantizes_by_numbers(const Kernel* kernel) const {
    if (!runs(kernel, {Operator::quantize})) return false;
    const ValueFacts& bytes = definition_[kernel->result];
    return !is_byte(definition_[kernel->x.values].dtype) && definition_[bytes.scale].number &&
           definition_[bytes.zero_point].number;
  }

  static void drop_joined(std::vector<Kernel>& kernels) {
    std::erase_if(kernels, [](const Kernel& kernel) { return kernel.nodes.empty(); });
  }

 private:
  const Definition& definition_;
  std::vector<std::vector<Kernel*>> readers_;
  std::vector<Kernel*> makers_;
};

}  // namespace sievelet::graph

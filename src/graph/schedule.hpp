// What a graph launches, in order, and where its values lie. None of it depends on an extent.
#pragma once

#include "graph/definition.hpp"

namespace sievelet::graph {

/// The values behind an `Operand`.
struct Parts {
  ValueId values = none;
  ValueId scale = none;
  ValueId zero_point = none;
};

/// What a row kernel does to `Kernel::x`.
struct Rows {
  int node = 0;           ///< the norm, or the activation
  ValueId floats = none;  ///< what that gives, be it stored or not
  ValueId residual = none;
  ValueId up = none;
  ValueId sum = none;  ///< of x and the residual
  Parts quantized = {};
  int rotation = 0;
  /// Whether `quantized` are temporaries, which products read in place of `floats`.
  bool quantizes_for_products = false;
  bool feature_major = false;  ///< those bytes, for sparse layers
};

/// A node and the steps that were folded into it. A view is one too, though it launches nothing.
struct Kernel {
  std::vector<int> nodes = {};
  ValueId result = none;             ///< of the last node; its first, where there are several
  std::vector<ValueId> stored = {};  ///< every value that it writes

  Parts x = {};                       ///< of a product, or what a pass over steps starts from
  std::optional<Weight> weight = {};  ///< of a product
  ValueId x_as = none;  ///< the bytes that a convolution makes of x itself, and does not store
  ValueId bias = none;
  Epilogue epilogue = {};            ///< with stand-ins for its arrays
  std::vector<Parts> operands = {};  ///< one for each step

  std::optional<Rows> rows = {};

  /// The result may be larger than the product, in some call.
  bool may_enlarge = false;
  bool feature_major = false;  ///< the result, for the sparse layers that read it
  std::vector<std::string> notes = {};
};

/// Where a value lies.
struct Assignment {
  ValueId root = none;         ///< itself, or what it is a view of
  int buffer = -1;             ///< in the workspace
  int output = -1;             ///< the caller's array that it is written to, if its strides allow
  bool pads_rows = false;      ///< to whole pieces, which a product stores as vectors
  bool channels_last = false;  ///< an image, as convolutions read and write them
  bool is_sliced = false;      ///< a view that may leave out some of its root
};

struct Schedule {
  std::vector<int> nodes;  ///< those that an output depends on
  std::vector<Kernel> kernels;
  std::vector<Assignment> assignments;  ///< for each value
  int buffers = 0;
};

/// Groups the nodes into kernels. Fusing a gate replaces its two weights in `definition`.
Schedule make_schedule(Definition& definition, std::span<const ValueId> outputs, bool fuse);

/// Gives each result a buffer. Values that are never alive together share a buffer.
void assign_buffers(const Definition& definition, std::span<const ValueId> outputs,
                    Schedule& schedule);

/// `value` with its scale and zero point.
inline Parts parts_of(const Definition& definition, ValueId value) {
  return {value, definition[value].scale, definition[value].zero_point};
}

/// Calls `visit` with every value that a node reads: its inputs, and their grids.
template <class Visit>
void for_each_read(const Definition& definition, std::span<const ValueId> inputs, Visit visit) {
  for (const ValueId input : inputs) {
    if (input == none) continue;
    for (const ValueId part : {input, definition[input].scale, definition[input].zero_point}) {
      if (part != none) visit(part);
    }
  }
}

/// The same for a kernel.
template <class Visit>
void for_each_read(const Definition& definition, const Kernel& kernel, Visit visit) {
  std::vector<Parts> reads = kernel.operands;
  reads.insert(reads.end(), {kernel.x, {kernel.bias}});
  const Node& head = definition.nodes()[kernel.rows ? kernel.rows->node : kernel.nodes[0]];
  if (!kernel.weight && !is_step(head.op)) {
    for_each_read(definition, std::span(head.inputs).subspan(1), visit);
  }
  if (kernel.rows) reads.insert(reads.end(), {{kernel.rows->residual}, {kernel.rows->up}});
  for (const auto& [values, scale, zero_point] : reads) {
    for (const ValueId part : {values, scale, zero_point}) {
      if (part != none) visit(part);
    }
  }
}

/// As `Graph::explain`. `plans` is empty, or has some lines for each kernel.
std::string describe(const Definition& definition, const Schedule& schedule,
                     std::span<const std::string> plans);

}  // namespace sievelet::graph

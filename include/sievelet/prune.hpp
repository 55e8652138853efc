#pragma once

#include <optional>

#include "sievelet/array.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// The pattern that `prune` makes, and how it ranks entries.
struct PruneOptions {
  int vector = auto_vector;
  /// What each entry is worth; a column vector is worth their sum. By default the squared weight.
  std::optional<View> scores = {};
  /// Arranges the columns as the kernels like them. Without it each strip keeps its best ones.
  bool aligned = true;
  /// `Pattern::two_four` keeps the best two of every four entries. It takes a sparsity of 0.5.
  Pattern pattern = Pattern::column_vectors;
};

struct Pruned {
  Array mask;       ///< boolean, on the host, true where an entry stays
  int vector;       ///< the strip height that was used, or `dense_vector` for 2:4
  double sparsity;  ///< the share really removed
};

/// Chooses the column vectors, or the entries, of an `[N, K]` weight to keep. Synchronous.
Pruned prune(const View& weight, double sparsity, const PruneOptions& options = {});

}  // namespace sievelet

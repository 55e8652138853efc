#pragma once

#include "core/workspace.hpp"
#include "cuda/common/ptx.cuh"
#include "plan/product.hpp"

namespace sievelet::cuda {

/// One of the arrays in a weight's buffer, by its offset in the `Layout`.
template <class T>
SIEVELET_DEVICE const T* weight_array(const Product& product, size_t offset) {
  return in_global(array_at<const T>(product.weights, offset));
}

/// The steps of the strip or band at `place` in the weight's order, by a table of where each
/// starts. Where all are equally long, as the pruner's are, a kernel need not wait for the table.
SIEVELET_DEVICE uint2 steps_of(const Product& product, const SparseLayout& sparse, size_t table,
                               int place) {
  const auto longest = static_cast<uint32_t>(sparse.longest);
  if (sparse.steps == int64_t{longest} * product.plan.feature_tiles) {
    const uint32_t first = sparse.first_step + place * longest;
    return {first, first + longest};
  }
  const uint32_t* starts = weight_array<uint32_t>(product, table) + place;
  return {starts[0], starts[1]};
}

}  // namespace sievelet::cuda

// Telling the L2 what the TMA will not need again.
#pragma once

#include "cuda/arch/tma.cuh"

namespace sievelet::cuda {

/// As `load_box`, with an L2 policy.
SIEVELET_DEVICE void load_box(uint32_t to, const CUtensorMap& map, int column, int row, int matrix,
                              Barrier done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(done.address), "l"(policy)
      : "memory");
}

SIEVELET_DEVICE void store_box(uint32_t from, const CUtensorMap& map, int column, int row,
                               int matrix, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], "
      "[%4], %5;" ::"l"(&map),
      "r"(column), "r"(row), "r"(matrix), "r"(from), "l"(policy)
      : "memory");
}

/// With `streams`, the L2 gives these lines up before others.
SIEVELET_DEVICE uint64_t cache_policy(bool streams) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return streams ? first : normal;
}

}  // namespace sievelet::cuda

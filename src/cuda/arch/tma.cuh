// Hopper's tensor memory accelerator (TMA), which copies between global and shared memory.
#pragma once

#include <cuda.h>

#include "cuda/common/pipeline.cuh"

namespace sievelet::cuda {

/// True in one lane of a whole warp. The compiler knows that, and so issues its copies directly.
SIEVELET_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Arrives, and makes the phase wait for `bytes` from the TMA too.
SIEVELET_DEVICE void expect_bytes(Barrier barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address),
               "r"(bytes)
               : "memory");
}

SIEVELET_DEVICE void load_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

/// As `load_bytes`, to the same place in both blocks of a cluster of two.
SIEVELET_DEVICE void multicast_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "h"(uint16_t{3})
      : "memory");
}

SIEVELET_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Loads one box of a `tile_map`; what lies outside the array reads as zero.
SIEVELET_DEVICE void load_box(uint32_t to, const CUtensorMap& map, int column, int row, int matrix,
                              Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(done.address)
      : "memory");
}

/// Starts storing one box of a `tile_map`; what lies outside the array is left out.
SIEVELET_DEVICE void store_box(uint32_t from, const CUtensorMap& map, int column, int row,
                               int matrix) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(column), "r"(row), "r"(matrix), "r"(from)
      : "memory");
}

SIEVELET_DEVICE void commit_boxes() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Returns once this thread's committed boxes have left shared memory.
SIEVELET_DEVICE void wait_for_boxes_to_leave() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Orders ordinary writes to shared memory before reads by the TMA or by `wgmma`.
SIEVELET_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace sievelet::cuda

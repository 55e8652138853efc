// Hopper's copy engine (TMA), clusters and register budgets.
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

/// Arrives, and makes the phase wait for `bytes` from the copy engine too.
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

/// As `load_box`, to the same place in both blocks of a cluster of two.
SIEVELET_DEVICE void load_box_for_pair(uint32_t to, const CUtensorMap& map, int column, int row,
                                       Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(0), "r"(done.address), "h"(uint16_t{3})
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

/// Orders ordinary writes to shared memory before reads by the copy engine or by `wgmma`.
SIEVELET_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Makes initialised barriers visible to the copy engine and to the cluster.
SIEVELET_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// A barrier for the whole cluster, which does not wait for this thread's writes to become visible.
SIEVELET_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// The same shared-memory address in another block of the cluster.
SIEVELET_DEVICE uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

SIEVELET_DEVICE void arrive_in_block(int rank, Barrier barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, barrier.address))
               : "memory");
}

/// A barrier among the threads that multiply, which leaves out those that load.
SIEVELET_DEVICE void synchronize_consumers(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

template <int Registers>
SIEVELET_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
SIEVELET_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace sievelet::cuda

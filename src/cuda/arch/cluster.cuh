// Hopper's thread block clusters, and the instructions of warp specialization.
#pragma once

#include "cuda/common/pipeline.cuh"

namespace sievelet::cuda {

/// Makes initialised barriers visible to the TMA and to the cluster.
SIEVELET_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// A barrier for the whole cluster, which does not wait for this thread's writes to become visible.
SIEVELET_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// This block's number within its cluster.
SIEVELET_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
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

/// Writes four words to another block, and counts their bytes at a barrier there. Both addresses
/// come from `in_block`.
SIEVELET_DEVICE void send_words(uint32_t to, const uint32_t* four, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
      "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(barrier)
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

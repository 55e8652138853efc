// Handing sums to another block of a cluster. A fence would wait for the L2; this way does not.
#pragma once

#include "cuda/common/hopper.cuh"
#include "plan/product.hpp"

namespace sievelet::cuda {

/// A barrier for each of eight warps, which counts the bytes that its twins send it. It serves
/// once.
class Mailboxes {
 public:
  /// They lie behind the pipeline's, among the barriers at `barriers`.
  SIEVELET_DEVICE explicit Mailboxes(uint32_t barriers) : first_(barriers + barrier_bytes / 2) {}

  /// For one thread, before the cluster meets.
  SIEVELET_DEVICE void initialize() const {
#pragma unroll
    for (int warp = 0; warp < 8; ++warp) of(warp).initialize(1);
  }

  /// Writes this lane's `Count` words to block `rank`, four in every 512 bytes from `address` on.
  template <int Count>
  SIEVELET_DEVICE void send(int rank, int warp, uint32_t address, const uint32_t* words) const {
    const uint32_t to = in_block(rank, address);
    const uint32_t barrier = in_block(rank, of(warp).address);
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to + i * 128),
          "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]), "r"(barrier)
          : "memory");
    }
  }

  /// Returns once each lane of the warp has been sent so many words.
  SIEVELET_DEVICE void receive(int warp, int words) const {
    if (lane_index() == 0) expect_bytes(of(warp), words * 128);
    of(warp).wait(0);
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE Barrier of(int warp) const { return {first_ + 8 * warp}; }

  uint32_t first_;
};

}  // namespace sievelet::cuda

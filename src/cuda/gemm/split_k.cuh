// Split-K within a cluster: each block multiplies a share of K, and they add up their accumulators
// through one another's shared memory. A fence would wait for the L2; this way does not.
#pragma once

#include "cuda/arch/cluster.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/common/epilogue.cuh"
#include "plan/product.hpp"

namespace sievelet::cuda {

/// One warp's side of the exchange. A tile's accumulators are cut into parts, of `part_words` for
/// each lane, which are dealt out to the blocks in turn. A part's owner gets the others' copies in
/// its pipeline stages: a block that splits K has one tile, so they are free after `cluster_sync`.
///
/// With `KeepsOwn` the owner's copy goes to shared memory too, where a loop can index it. The
/// cluster's size is then a power of two, which spares the smallest products a division.
template <bool KeepsOwn>
class SplitK {
 public:
  SIEVELET_DEVICE SplitK(const Plan& plan, uint32_t memory, int warp, int part_words)
      : cluster_(plan.cluster),
        part_bytes_(part_words * 128),
        parts_(memory + lane_index() * 16),
        mailbox_(mailbox(plan, memory, warp)) {}

  /// For one thread, before the cluster meets.
  static SIEVELET_DEVICE void initialize(const Plan& plan, uint32_t memory) {
#pragma unroll
    for (int warp = 0; warp < 8; ++warp) mailbox(plan, memory, warp).initialize(1);
  }

  /// How many parts after `part` the next one that this block owns comes.
  [[nodiscard]] SIEVELET_DEVICE int distance(int part) const {
    if constexpr (KeepsOwn) return (blockIdx.x - part) & (cluster_ - 1);
    const int ahead = cluster_rank() - owner(part);
    return ahead < 0 ? ahead + cluster_ : ahead;
  }

  /// Hands over `Count` words of a part, from its word `first` on.
  template <int Count>
  SIEVELET_DEVICE void send(int part, int first, const uint32_t* words) const {
    const uint32_t place = address(part, distance(part), first);
    if (KeepsOwn && distance(part) == 0) {
#pragma unroll
      for (int i = 0; i < Count; i += 4) write_words(place + i * 128, words + i);
      return;
    }
    const uint32_t to = in_block(owner(part), place);
    const uint32_t barrier = in_block(owner(part), mailbox_.address);
#pragma unroll
    for (int i = 0; i < Count; i += 4) send_words(to + i * 128, words + i, barrier);
  }

  /// Returns once every other block has sent each lane so many words. It serves once.
  SIEVELET_DEVICE void receive(int words) const {
    if (lane_index() == 0) expect_bytes(mailbox_, words * (cluster_ - 1) * 128);
    mailbox_.wait(0);
  }

  /// Adds the copies of `Count` words of a part to `acc`, in a fixed order.
  template <int Count>
  SIEVELET_DEVICE void add(int part, int first, bool integers, uint32_t* acc) const {
#pragma unroll 1
    for (int copy = first_copy; copy < cluster_; ++copy) {
#pragma unroll
      for (int i = 0; i < Count; i += 4) {
        const uint4 four = read_words(address(part, copy, first + i));
        const uint32_t words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          acc[i + j] =
              word(add_sums(__uint_as_float(acc[i + j]), __uint_as_float(words[j]), integers));
        }
      }
    }
  }

 private:
  static constexpr int first_copy = KeepsOwn ? 0 : 1;

  /// Counts the bytes that a warp's twins send it. They lie behind the pipeline's barriers.
  static SIEVELET_DEVICE Barrier mailbox(const Plan& plan, uint32_t memory, int warp) {
    return {memory + plan.shared_bytes - barrier_bytes / 2 + 8 * warp};
  }

  [[nodiscard]] SIEVELET_DEVICE int owner(int part) const {
    return KeepsOwn ? part & (cluster_ - 1) : part % cluster_;
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t address(int part, int copy, int first) const {
    const int copies_before = KeepsOwn ? part & -cluster_ : part / cluster_ * (cluster_ - 1);
    return parts_ + (copies_before + copy - first_copy) * part_bytes_ + first * 128;
  }

  int cluster_;
  int part_bytes_;
  uint32_t parts_;
  Barrier mailbox_;
};

/// Adds up each warp's first `count` accumulators in one of the blocks, and tells whether that is
/// this one.
template <int Count>
SIEVELET_DEVICE bool add_across_cluster(uint32_t (&acc)[Count], int count, bool integers,
                                        uint32_t memory, const Plan& plan, int warp) {
  const SplitK<false> split(plan, memory, warp, count);
  // Runs of 32, so that few registers go round the loop over blocks.
  const auto for_each_run = [count](auto body) {
#pragma unroll
    for (int first = 0; first < Count; first += 32) {
      if (first >= count) break;
      body(first);
    }
  };
  cluster_sync();
  if (split.distance(warp) > 0) {
    for_each_run([&](int first) { split.send<32>(warp, first, acc + first); });
    return false;
  }
  split.receive(count);
  with_constant<2>(integers, [&](auto adds_integers) {
    for_each_run([&](int first) { split.add<32>(warp, first, adds_integers, acc + first); });
  });
  return true;
}

}  // namespace sievelet::cuda

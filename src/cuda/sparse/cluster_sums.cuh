// Splitting K among the blocks of a cluster, for the sparse kernels on Hopper.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/mailbox.cuh"

namespace sievelet::cuda {

/// Adds up each warp's first `count` sums in one of the blocks, in a fixed order, and tells whether
/// that is this one. A block that splits K has one tile, so its stages at `memory` are free by now.
template <int Count>
SIEVELET_DEVICE bool add_across_cluster(uint32_t (&sums)[Count], int count, bool integers,
                                        uint32_t memory, const Plan& plan, int warp) {
  const Mailboxes mailboxes(memory + plan.shared_bytes - barrier_bytes);
  const int cluster = plan.cluster;
  const int owner = warp % cluster;
  const int distance = (blockIdx.x + cluster - owner) % cluster;
  const int part_bytes = count * 128;
  const uint32_t parts = memory + warp / cluster * (cluster - 1) * part_bytes + lane_index() * 16;
  meet_cluster();
  if (distance > 0) {
#pragma unroll
    for (int first = 0; first < Count; first += 32) {
      if (first >= count) break;
      mailboxes.send<32>(owner, warp, parts + (distance - 1) * part_bytes + first * 128,
                         sums + first);
    }
    return false;
  }
  mailboxes.receive(warp, (cluster - 1) * count);
  with_constant<2>(integers, [&](auto adds_integers) {
  // The loop over blocks is the inner one, so that few registers go round it.
#pragma unroll
    for (int first = 0; first < Count; first += 32) {
      if (first >= count) break;
#pragma unroll 1
      for (int other = 0; other < cluster - 1; ++other) {
#pragma unroll
        for (int i = first; i < first + 32; i += 4) {
          const uint4 four = read_words(parts + other * part_bytes + i * 128);
          const uint32_t part[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            sums[i + j] = word(
                add_sums(__uint_as_float(sums[i + j]), __uint_as_float(part[j]), adds_integers));
          }
        }
      }
    }
  });
  return true;
}

}  // namespace sievelet::cuda

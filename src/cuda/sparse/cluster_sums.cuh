// Splitting K among the blocks of a cluster, for the sparse kernels on Hopper.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/hopper.cuh"

namespace sievelet::cuda {

/// Adds up each warp's first `count` sums in one of the blocks, in a fixed order, and tells whether
/// that is this one. A block that splits K has one tile, so its stages at `memory` are free by now.
template <int Count>
SIEVELET_DEVICE bool add_across_cluster(uint32_t (&sums)[Count], int count, bool integers,
                                        uint32_t memory, int cluster, int warp, int warps) {
  const int rank = blockIdx.x % cluster;
  const bool owns = warp % cluster == rank;
  const uint32_t mine = memory + warp * count * 128 + lane_index() * 16;
  synchronize_consumers(32 * warps);
  if (!owns) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      if (i < count) write_words(mine + i * 128, sums + i);
    }
  }
  synchronize_cluster();
#pragma unroll 1
  for (int other = 0; owns && other < cluster; ++other) {
    if (other == rank) continue;
#pragma unroll
    for (int first = 0; first < Count; first += 32) {
      if (first >= count) break;
      uint4 parts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) parts[i] = load_from_block(other, mine + (first + 4 * i) * 128);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const uint4& four = parts[i / 4];
        const uint32_t part = i % 4 == 0   ? four.x
                              : i % 4 == 1 ? four.y
                              : i % 4 == 2 ? four.z
                                           : four.w;
        sums[first + i] =
            word(add_sums(__uint_as_float(sums[first + i]), __uint_as_float(part), integers));
      }
    }
  }
  meet_cluster();  // no block may leave while its sums are being read
  return owns;
}

}  // namespace sievelet::cuda

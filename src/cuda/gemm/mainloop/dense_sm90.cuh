// Dense int8 weights on Hopper's tensor cores.
#pragma once

#include "cuda/gemm/mainloop/block_loader.cuh"

namespace sievelet::cuda {

/// A cooperative warpgroup has 64 tokens of a tile. In ping-pong it has all 128, as two products
/// whose accumulators start at 0 and 64. These take the tokens in halves, or with `Interleaves` in
/// alternate runs of 8, which leaves a thread's four rows 8 apart.
///
/// One kernel cannot choose between the two at run time: ptxas then serializes its `wgmma`.
template <bool PingPongs, bool Interleaves = false>
struct DenseMainloop : BlockLoader<BlocksLayout> {
  static_assert(PingPongs || !Interleaves);

  static SIEVELET_DEVICE bool ping_pong() { return PingPongs; }

  [[nodiscard]] SIEVELET_DEVICE Tile part_of(Tile tile, int warpgroup) const {
    if (ping_pong()) return tile;
    return {tile.token + warpgroup * 64, tile.column, tile.columns, 64};
  }

  template <class Body>
  SIEVELET_DEVICE void with_mma(const Tile& tile, int warpgroup, Accumulators& acc,
                                Body body) const {
    const int tokens_before = PingPongs ? 0 : warpgroup * 64 * depth_tile;
    with_dtype<DType::int8, DType::uint8>(product.x.dtype, [&](auto x_type) {
      with_constant<PingPongs ? 2 : 4>(tile.weight_blocks(product) - 1, [&](auto last_block) {
        constexpr int features = (decltype(last_block)::value + 1) * blocks::features;
        body([&](uint32_t stage, int) {
          multiply<decltype(x_type)::value, features>(acc, stage + tokens_before,
                                                      stage + token_bytes);
        });
      });
    });
  }

 private:
  template <DType X, int Features>
  static SIEVELET_DEVICE void multiply(Accumulators& acc, uint32_t tokens, uint32_t weights) {
    constexpr int run_bytes = 8 * depth_tile;
    constexpr int second = Interleaves ? run_bytes : 64 * depth_tile;
    const uint64_t x = matrix_descriptor(tokens, 16, (Interleaves ? 2 : 1) * run_bytes, true);
    const uint64_t w = swizzled_rows(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < depth_tile; k += 32) {
      wgmma<X, Features>(acc, x + (k >> 4), w + (k >> 4), 1);
      if constexpr (PingPongs) {
        wgmma<X, Features, 64>(acc, x + ((second + k) >> 4), w + (k >> 4), 1);
      }
    }
  }
};

}  // namespace sievelet::cuda

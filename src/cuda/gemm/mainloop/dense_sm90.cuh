// Dense int8 weights: one warp loads both operands by TMA.
//
// A stage is 128 tokens, then one to four blocks of weights. In a cluster of two the blocks have
// neighbouring tokens, and each loads half of the weights for both.
#pragma once

#include "cuda/gemm/dense_tile.cuh"
#include "cuda/gemm/sm90_kernel.cuh"
#include "plan/persistent.hpp"

namespace sievelet::cuda {

/// A cooperative warpgroup has 64 tokens of a tile. In ping-pong it has all 128, as two products
/// whose accumulators start at 0 and 64. These take the tokens in halves, or with `Interleaves` in
/// alternate runs of 8, which leaves a thread's four rows 8 apart.
///
/// One kernel cannot choose between the two at run time: ptxas then serializes its `wgmma`.
template <bool PingPongs, bool Interleaves = false>
struct DenseMainloop {
  static_assert(PingPongs || !Interleaves);
  using Tile = DenseTile;
  struct Params {
    CUtensorMap x;
    persistent::Raster raster;
  };
  static constexpr int producers = 1;
  static constexpr int producer_arrivals = 1;
  static constexpr bool multicasts = true;
  static constexpr int token_bytes = persistent::tile_tokens * depth_tile;

  const Product& product;
  const Params& params;

  [[nodiscard]] SIEVELET_DEVICE int stage_bytes() const {
    return blocks::stage_bytes(persistent::tile_tokens, product.plan.tile_features);
  }
  static SIEVELET_DEVICE bool ping_pong() { return PingPongs; }
  [[nodiscard]] SIEVELET_DEVICE int sharers() const { return product.plan.cluster; }
  [[nodiscard]] SIEVELET_DEVICE int steps(const Tile&) const {
    return product.layout.depth_tiles();
  }

  [[nodiscard]] SIEVELET_DEVICE Tile tile_at(uint32_t index) const {
    const persistent::Raster& raster = params.raster;
    const int pairs = raster.cluster - 1;
    const auto whole = static_cast<uint32_t>(raster.whole_tiles);
    const uint32_t work = index >> pairs;
    const bool is_cut = work >= whole;
    Tile tile = Tile::at(is_cut ? whole + (work - whole) / raster.parts : work, raster.panel_tiles,
                         raster.token_groups, raster.feature_tiles,
                         persistent::tile_tokens << pairs, raster.tile_columns);
    tile.tokens = persistent::tile_tokens;
    tile.token += (index & pairs) * tile.tokens;
    if (is_cut) {
      const int before = (work - whole) % raster.parts * raster.part_columns;
      tile.column += before;
      tile.columns = min(raster.part_columns, tile.columns - before);
    }
    // A part that lies past the last feature still has a block, of which nothing is stored.
    const int left = product.layout.features - product.fused_gate - tile.column;
    tile.columns = min(tile.columns, round_up(max(left, 1), blocks::features));
    return tile;
  }

  [[nodiscard]] SIEVELET_DEVICE Tile part_of(Tile tile, int warpgroup) const {
    if (ping_pong()) return tile;
    return {tile.token + warpgroup * 64, tile.column, tile.columns, 64};
  }

  SIEVELET_DEVICE void prefetch() const {
    if (threadIdx.x == 0) prefetch_map(params.x);
  }

  SIEVELET_DEVICE void produce(Pipeline pipeline, int) const {
    const int depth_tiles = product.layout.depth_tiles();
    const bool in_pair = sharers() > 1;
    const int share = blocks::bytes >> in_pair;
    const int share_start = (blockIdx.x & in_pair) * share;
    for (TileScheduler tiles(*this); tiles.advance();) {
      const Tile tile = tiles.tile();
      const int count = tile.weight_blocks(product);
      const uint8_t* weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = tile.weights(product, i) + share_start;
      if (tiles.turn() == 0) {
        warm_weights(tile, count);
        wait_for_previous_kernel();
      }
#pragma unroll 1
      for (int k = 0; k < depth_tiles; ++k, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (!is_elected()) continue;
        expect_bytes(pipeline.full(), token_bytes + count * blocks::bytes);
        load_box(pipeline.stage(), params.x, k * depth_tile, tile.token, 0, pipeline.full());
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i == count) break;
          const uint32_t to = pipeline.stage() + token_bytes + i * blocks::bytes + share_start;
          const uint8_t* from = weights[i] + int64_t{k} * blocks::bytes;
          in_pair ? multicast_bytes(to, from, share, pipeline.full())
                  : load_bytes(to, from, share, pipeline.full());
        }
      }
    }
    // The other block of a pair signals our barriers until it has read every stage.
    for (int stage = 0; in_pair && stage < product.plan.stages; ++stage, pipeline.advance()) {
      pipeline.wait_until_empty();
    }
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

  static SIEVELET_DEVICE bool reduce(Accumulators&, uint32_t, int) { return true; }

 private:
  /// Weights do not depend on the kernel before, and most likely are not in the L2. While that
  /// kernel ends, each of the blocks that will read them asks for a different step.
  SIEVELET_DEVICE void warm_weights(const Tile& tile, int count) const {
    const int step = tile.token / persistent::tile_tokens;
    if (step >= product.layout.depth_tiles() || lane_index() >= count) return;
    prefetch_range(tile.weights(product, lane_index()) + int64_t{step} * blocks::bytes,
                   blocks::bytes);
  }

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

// The producer for weights in blocks, dense or 2:4: one warp loads both operands by TMA.
//
// A stage is 128 tokens, then one to four blocks of weights. In a cluster of two the blocks have
// neighbouring tokens, and each loads half of the weights for both.
#pragma once

#include "cuda/gemm/dense_tile.cuh"
#include "cuda/gemm/sm90_kernel.cuh"
#include "plan/persistent.hpp"

namespace sievelet::cuda {

/// All of a `Mainloop` but how its consumers multiply.
template <class Format>
struct BlockLoader {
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

  [[nodiscard]] SIEVELET_DEVICE BlockSteps along_k() const {
    return BlockSteps::in<Format>(product.layout);
  }
  [[nodiscard]] SIEVELET_DEVICE int stage_bytes() const {
    return along_k().stage_bytes(persistent::tile_tokens, product.plan.tile_features);
  }
  [[nodiscard]] SIEVELET_DEVICE int sharers() const { return product.plan.cluster; }
  [[nodiscard]] SIEVELET_DEVICE int steps(const Tile&) const { return along_k().count; }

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
    // A part that lies past the last feature still has weights, of which nothing is stored.
    const int left = product.layout.features - product.fused_gate - tile.column;
    tile.columns = min(tile.columns, round_up(max(left, 1), persistent::column_unit<Format>));
    return tile;
  }

  SIEVELET_DEVICE void prefetch() const {
    if (threadIdx.x == 0) prefetch_map(params.x);
  }

  SIEVELET_DEVICE void produce(Pipeline pipeline, int) const {
    const BlockSteps along = along_k();
    const bool in_pair = sharers() > 1;
    const int share = along.block_bytes >> in_pair;
    const int share_start = (blockIdx.x & in_pair) * share;
    for (TileScheduler tiles(*this); tiles.advance();) {
      const Tile tile = tiles.tile();
      const int count = tile.weight_blocks(product);
      const uint8_t* weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = tile.weights<Format>(product, i) + share_start;
      if (tiles.turn() == 0) {
        warm_weights(tile, count);
        wait_for_previous_kernel();
      }
#pragma unroll 1
      for (int k = 0; k < along.count; ++k, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (!is_elected()) continue;
        expect_bytes(pipeline.full(), token_bytes + count * along.block_bytes);
        load_box(pipeline.stage(), params.x, k * along.columns, tile.token, 0, pipeline.full());
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i == count) break;
          const uint32_t to = pipeline.stage() + token_bytes + i * along.block_bytes + share_start;
          const uint8_t* from = weights[i] + int64_t{k} * along.block_bytes;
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

  static SIEVELET_DEVICE bool reduce(Accumulators&, uint32_t, int) { return true; }

 private:
  /// Weights do not depend on the kernel before, and most likely are not in the L2. While that
  /// kernel ends, each of the blocks that will read them asks for a different step.
  SIEVELET_DEVICE void warm_weights(const Tile& tile, int count) const {
    const BlockSteps along = along_k();
    const int step = tile.token / persistent::tile_tokens;
    if (step >= along.count || lane_index() >= count) return;
    prefetch_range(tile.weights<Format>(product, lane_index()) + int64_t{step} * along.block_bytes,
                   along.block_bytes);
  }
};

}  // namespace sievelet::cuda

// The L2 gather for strips of 64 or 128 rows of 16-bit weights.
//
// A stage is one step: a run of 32 swizzled rows of x for each 64 tokens, then the weights.
#pragma once

#include "cuda/gemm/mainloop/gather_base.cuh"

namespace sievelet::cuda {

/// The weights are the A operand. A warp has 16 features, and its accumulator `i` is of feature
/// `i / 2 % 2 * 8` onwards and token `i / 4 * 8` onwards.
struct GatherMainloop : GatherBase {
  using Tile = StripTile;
  static constexpr int producer_arrivals = 32 + 1;
  static constexpr int run_bytes = gather::slots * 128;

  static SIEVELET_DEVICE int steps(const Tile& tile) { return tile.steps; }

  [[nodiscard]] SIEVELET_DEVICE Tile tile_at(uint32_t index) const {
    const SparseTile tile(product, index);
    const uint2 strip =
        steps_of(product, product.layout.gather(), product.layout.gather().offsets, tile.across);
    const Share share = tile.share_of(product, strip.y - strip.x);
    return {tile.token, tile.matrix,
            weight_array<int32_t>(product, product.layout.gather().order)[tile.across],
            int(strip.x + share.begin), share.size()};
  }

  SIEVELET_DEVICE void produce(Pipeline pipeline, int warp) const {
    with_tokens([&](auto tokens) { gather_steps<decltype(tokens)::value>(pipeline, warp); });
  }

  template <class Body>
  SIEVELET_DEVICE void with_mma(const Tile&, int warpgroup, Accumulators& acc, Body body) const {
    const int weights_before = ping_pong() ? 0 : warpgroup * gather::step_bytes;
    with_dtype<DType::float16, DType::bfloat16>(product.x.dtype, [&](auto x_type) {
      with_tokens([&](auto width) {
        constexpr DType type = decltype(x_type)::value;
        constexpr int tokens = decltype(width)::value;
        body([&](uint32_t stage, int) {
          const uint64_t x = matrix_descriptor(stage, run_bytes, 1024, true);
          const uint64_t w =
              matrix_descriptor(stage + tokens / 64 * run_bytes + weights_before, 128, 256, false);
          fence_async_proxy();
          wgmma_fence();
          wgmma<type, tokens>(acc, w, x, 1);
          wgmma<type, tokens>(acc, w + (gather::step_bytes / 2 >> 4), x + (run_bytes / 2 >> 4), 1);
        });
      });
    });
  }

 private:
  /// Walks every fourth step of a block's tiles. It knows each step's columns one turn early, since
  /// the gather cannot start without them.
  class StepCursor {
   public:
    SIEVELET_DEVICE StepCursor(const GatherMainloop& mainloop, int first)
        : tiles(mainloop), product_(mainloop.product) {
      advance(first);
    }

    SIEVELET_DEVICE void advance(int steps) {
      step += steps;
      while (step >= end_) {
        done = !tiles.advance();
        if (done) return;
        const uint32_t begin = tiles[&Tile::first_step];
        step += begin - end_;
        end_ = begin + tiles[&Tile::steps];
      }
      const int32_t* columns = weight_array<int32_t>(product_, product_.layout.gather().indices);
      column = columns[size_t{step} * gather::slots + lane_index()];
    }

    TileScheduler<GatherMainloop> tiles;
    bool done = false;
    uint32_t step = 0;
    int column = 0;  ///< the one in this lane's slot

   private:
    const Product& product_;
    uint32_t end_ = 0;
  };

  /// Calls `body` with a tile's 64, 128 or 256 tokens as a compile-time constant.
  template <class Body>
  SIEVELET_DEVICE void with_tokens(Body body) const {
    with_constant<3>(product.plan.tile_tokens / 128, [&](auto doublings) {
      body(std::integral_constant<int, 64 << decltype(doublings)::value>());
    });
  }

  template <int Tokens>
  SIEVELET_DEVICE void gather_steps(Pipeline pipeline, int warp) const {
    constexpr int chunks = Tokens / piece;
    const int chunk = lane_index() % chunks;
    const int first_slot = lane_index() / chunks;
    const int weight_bytes = product.plan.tile_features / gather::features * gather::step_bytes;
    StepCursor cursor(*this, warp);
    const uint32_t place = kept_in_register(chunk / 8 * run_bytes + swizzled(first_slot, chunk));
    pipeline.skip(warp);
    wait_for_previous_kernel();
    while (!cursor.done) {
      const uint32_t start = row_start(cursor.column);
      const int token = cursor.tiles[&Tile::token] + chunk * piece;
      const bool is_past = token >= product.x.columns;
      const uint4* from = chunk_of_rows<2>(cursor.tiles[&Tile::matrix], token);
      const uint8_t* weights =
          product.weights + product.layout.values + size_t{cursor.step} * weight_bytes;
      cursor.advance(producers);

      pipeline.wait_until_empty();
      if (lane_index() == 0) {
        expect_bytes(pipeline.full(), weight_bytes);
        load_bytes(pipeline.stage() + Tokens / 64 * run_bytes, weights, weight_bytes,
                   pipeline.full());
      }
      const uint32_t to = pipeline.stage() + place;
#pragma unroll
      for (int slot = 0; slot < gather::slots; slot += 32 / chunks) {
        const uint32_t row = __shfl_sync(all_lanes, start, slot + first_slot);
        copy_or_clear_async((to ^ slot % 8 * 16) + slot * 128, from + row, row == 0 || is_past);
      }
      pipeline.full().arrive_after_copies();
#pragma unroll
      for (int i = 0; i < producers; ++i) pipeline.advance();
    }
    commit_copies();
    wait_for_copies<0>();
  }
};

}  // namespace sievelet::cuda

// What the dense int8 kernels share: which weights a tile reads, and which results it owns.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/common/weights.cuh"
#include "plan/tiles.hpp"

namespace sievelet::cuda {

/// Features whose sums give each thread one piece in each of its rows.
inline constexpr int chunk_features = 32;

/// A tile of one or two blocks of weights. With a fused gate the second block is the gate's rows
/// for the first, and the tile is half as wide in the result.
struct DenseTile {
  int token;
  int column;
  int columns;
  int tokens;

  /// Tiles go across a few features, then down the tokens, so that those which run together share
  /// both operands in the L2.
  SIEVELET_DEVICE DenseTile(const Product& product, uint32_t index) {
    constexpr uint32_t panel = 16;
    const Plan& plan = product.plan;
    const uint32_t first = index / (panel * plan.token_tiles) * panel;
    const uint32_t width = min(panel, plan.feature_tiles - first);
    const uint32_t within = index - first * plan.token_tiles;
    columns = product.fused_gate != 0 ? blocks::features : plan.tile_features;
    tokens = plan.tile_tokens;
    token = within / width * tokens;
    column = (first + within % width) * columns;
  }

  /// Where one of the tile's blocks starts among the weight's rows.
  [[nodiscard]] SIEVELET_DEVICE int first_feature(const Product& product, int block) const {
    return column + block * (product.fused_gate != 0 ? product.fused_gate : blocks::features);
  }

  /// The first of a block's tiles of K, which follow one another.
  [[nodiscard]] SIEVELET_DEVICE const uint8_t* weights(const Product& product, int block) const {
    const int feature = min(first_feature(product, block), product.layout.features - 1);
    return product.weights + product.layout.values +
           int64_t{feature / blocks::features} * product.layout.depth_tiles() * blocks::bytes;
  }

  [[nodiscard]] SIEVELET_DEVICE int chunks() const { return columns / chunk_features; }

  /// The chunk of sums that a pass over chunk `chunk` of the result reads.
  static SIEVELET_DEVICE int chunk_for(int pass, int chunk) {
    return pass == gate_pass ? chunk + blocks::features / chunk_features : chunk;
  }

  [[nodiscard]] SIEVELET_DEVICE int column_of(int chunk) const {
    return column + chunk * chunk_features + lane_index() % 4 * piece;
  }

  /// How many of its tokens lie within the result.
  [[nodiscard]] SIEVELET_DEVICE int rows(const Program& program) const {
    return min(tokens, program.rows - token);
  }

  [[nodiscard]] SIEVELET_DEVICE Patch patch() const { return {token, tokens, column, columns}; }
};

/// Where value `i` of two rows of a chunk lies among the 16 sums that the tensor cores gave.
SIEVELET_DEVICE constexpr int sum_index(int i) { return i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2; }

}  // namespace sievelet::cuda

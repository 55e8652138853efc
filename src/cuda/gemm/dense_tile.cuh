// What the dense and the 2:4 kernels share: which weights a tile reads, and which results it owns.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/common/weights.cuh"
#include "plan/tiles.hpp"
#include "weights/blocks.hpp"

namespace sievelet::cuda {

/// Features whose accumulators give each thread one piece in each of its rows.
inline constexpr int chunk_features = 32;

/// Which accumulator holds which result, for a thread's two rows, 8 apart, of consecutive chunks.
/// docs/gemm.md draws it.
struct DenseAccLayout {
  static constexpr int chunk_values = 2 * piece;

  /// The accumulator of value `i`, where values go by chunk, then row, then column.
  static SIEVELET_DEVICE constexpr int accumulator(int i) {
    const int chunk = i / chunk_values;
    const int row = i / piece % 2;
    const int column = i % piece;
    return chunk * chunk_values + column / 2 * 4 + row * 2 + column % 2;
  }

  /// Of a thread's first value, within a warp's 16 rows and a chunk.
  static SIEVELET_DEVICE int first_row() { return lane_index() / 4; }
  static SIEVELET_DEVICE int first_column() { return lane_index() % 4 * piece; }
};

/// A rectangle of the result, whose weights are blocks of 64 features. With a fused gate, each
/// block is followed by the gate's rows for it.
struct DenseTile {
  int token;
  int column;
  int columns;
  int tokens;

  /// Tiles go across a panel of a few features, then down the tokens, so that those which run
  /// together share both operands in the L2.
  static SIEVELET_DEVICE DenseTile at(uint32_t index, uint32_t panel, uint32_t token_tiles,
                                      uint32_t feature_tiles, int tokens, int columns) {
    const uint32_t first = index / (panel * token_tiles) * panel;
    const uint32_t width = min(panel, feature_tiles - first);
    const uint32_t within = index - first * token_tiles;
    return {int(within / width * tokens), int((first + within % width) * columns), columns, tokens};
  }

  /// For the kernels whose tiles have one or two blocks.
  static SIEVELET_DEVICE DenseTile at(uint32_t index, const Product& product) {
    const Plan& plan = product.plan;
    return at(index, 16, plan.token_tiles, plan.feature_tiles, plan.tile_tokens,
              product.fused_gate != 0 ? blocks::features : plan.tile_features);
  }

  [[nodiscard]] SIEVELET_DEVICE int weight_blocks(const Product& product) const {
    return uint32_t(columns) / blocks::features << (product.fused_gate != 0);
  }

  /// Where one of the tile's blocks starts among the weight's rows.
  [[nodiscard]] SIEVELET_DEVICE int first_feature(const Product& product, int block) const {
    return product.fused_gate != 0
               ? column + block / 2 * blocks::features + block % 2 * product.fused_gate
               : column + block * blocks::features;
  }

  /// The first of a block's K steps, which follow one another.
  template <class Format = BlocksLayout>
  [[nodiscard]] SIEVELET_DEVICE const uint8_t* weights(const Product& product, int block) const {
    const int feature = min(first_feature(product, block), product.layout.features - 1);
    return product.weights + product.layout.values +
           BlockSteps::in<Format>(product.layout).offset(feature);
  }

  [[nodiscard]] SIEVELET_DEVICE int chunks() const { return columns / chunk_features; }

  /// The chunk of accumulators that a pass over chunk `chunk` of a tile of two blocks reads.
  static SIEVELET_DEVICE int chunk_for(int pass, int chunk) {
    return pass == gate_pass ? chunk + blocks::features / chunk_features : chunk;
  }

  [[nodiscard]] SIEVELET_DEVICE int column_of(int chunk) const {
    return column + chunk * chunk_features + DenseAccLayout::first_column();
  }

  /// How many of its tokens lie within the result.
  [[nodiscard]] SIEVELET_DEVICE int rows(const Program& program) const {
    return min(tokens, program.rows - token);
  }

  [[nodiscard]] SIEVELET_DEVICE Patch patch() const { return {token, tokens, column, columns}; }
};

}  // namespace sievelet::cuda

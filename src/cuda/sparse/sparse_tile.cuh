// What the sparse kernels share: their order of work, and the way from sums to the epilogue.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/prefetch.cuh"
#include "cuda/common/weights.cuh"
#include "plan/tiles.hpp"

namespace sievelet::cuda {

/// Tiles go across the features first, so that those which run together share their tokens.
struct SparseTile {
  int across = 0;  ///< which of the tiles across the features, in the weight's order
  int split = 0;   ///< of K, through the workspace
  int rank = 0;    ///< in a cluster that splits K
  int token = 0;
  int matrix = 0;

  SparseTile() = default;
  SIEVELET_DEVICE SparseTile(const Product& product, uint32_t index) {
    const Plan& plan = product.plan;
    const auto take = [&index](uint32_t count) {
      const uint32_t digit = index % count;
      index /= count;
      return digit;
    };
    if (plan.cluster > 1) rank = take(plan.cluster);
    across = take(plan.feature_tiles);
    if (plan.splits > 1) split = take(plan.splits);
    if (product.x.batch > 1) matrix = index / plan.token_tiles;
    token = (index - matrix * plan.token_tiles) * plan.tile_tokens;
  }

  /// This tile's part of `count` steps along K.
  [[nodiscard]] SIEVELET_DEVICE Share share_of(const Product& product, int count) const {
    return {count, split + rank, product.plan.splits * product.plan.cluster};
  }

  /// The rectangle of the result that has these features, and tokens counted from the tile's.
  [[nodiscard]] SIEVELET_DEVICE Patch patch(const Product& product, int feature, int features,
                                            int first_token, int tokens) const {
    const int start = token + first_token;
    if (product.features_are_columns) {
      return {matrix * product.x.columns + start, min(tokens, product.x.columns - start), feature,
              features};
    }
    return {matrix * product.layout.features + feature,
            min(features, product.layout.features - feature), start, tokens};
  }
};

/// Adds `count` partial sums for one piece, in a fixed order. `half_of(part, half)` reads them.
template <class HalfOf>
SIEVELET_DEVICE void add_up_pieces(Piece& values, int count, bool integers, HalfOf half_of) {
  fill(values, 0);
#pragma unroll 2
  for (int from = 0; from < count; ++from) {
    const float4 low = half_of(from, 0);
    const float4 high = half_of(from, 1);
    const Piece part = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < piece; ++i) values[i] = add_sums(values[i], part[i], integers);
  }
}

/// 1024 sums of one warp on their way through shared memory, from the tensor cores' order to
/// pieces of the result's rows, in either layout. They form a patch of 16, 32 or 64 columns.
class WarpStaging {
 public:
  SIEVELET_DEVICE explicit WarpStaging(uint8_t* memory) : sums_(reinterpret_cast<float*>(memory)) {}

  template <int Columns>
  SIEVELET_DEVICE float& at(int row, int column) const {
    return sums_[offset(Columns, row, column)];
  }

  /// A thread has four rows, and takes `Rows` at a time. Fewer take fewer registers.
  template <int Rows = 4>
  SIEVELET_DEVICE void finish_patch(const Program& program, const Patch& patch, int split) const {
    const int lanes = patch.columns / piece;
    const int shift = __ffs(lanes) - 1;
    const int step = 32 >> shift;
    const int column = (lane_index() & (lanes - 1)) * piece;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < 4; first += Rows) {
      const int row = (lane_index() >> shift) + first * step;
      const Place place{patch.row + row, step, patch.row + patch.rows, patch.column + column,
                        split};
      finish<Rows>(program, place, [&](int, float(&values)[Rows * piece]) {
#pragma unroll
        for (int i = 0; i < Rows * piece; i += 4) {
          const float4 four = *reinterpret_cast<const float4*>(
              sums_ + offset(patch.columns, row + i / piece * step, column + i % piece));
          values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z,
          values[i + 3] = four.w;
        }
      });
    }
    __syncwarp();
  }

 private:
  /// The padding, and the exchange of halves beyond column 32, keep lanes in different banks.
  static SIEVELET_DEVICE int offset(int columns, int row, int column) {
    return columns == 64 ? row * 72 + (column ^ (column >> 3 & 4)) : row * (columns + 4) + column;
  }

  float* sums_;
};

}  // namespace sievelet::cuda

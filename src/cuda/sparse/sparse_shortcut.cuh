// A `Shortcut` behind a sparse product, for 16-bit results without a residual or zero points. The
// steps run on the sums as the tensor cores left them, and only rounded values are rearranged.
#pragma once

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

inline bool has_sparse_shortcut(const Product& product, const Program& program) {
  const Head& head = program.heads[value_pass];
  const bool tokens_jump = product.features_are_columns && head.rows.scale.carries > 0;
  return program.shortcut.applies && !program.shortcut.adds_residual &&
         is_half(program.out.dtype) && !head.corrects_rows && !head.corrects_columns &&
         !tokens_jump;
}

/// The head's terms for a warp's features and up to 128 tokens, spread over its lanes. They are
/// asked for before the products, and shuffled to where they are needed after.
class WarpTerms {
 public:
  WarpTerms() = default;
  SIEVELET_DEVICE WarpTerms(const Product& product, const Program& program, const SparseTile& tile,
                            int first_feature) {
    if (!program.reads_arrays) return;
    const Head& head = program.heads[value_pass];
    const Terms& features = product.features_are_columns ? head.columns : head.rows;
    const Terms& tokens = product.features_are_columns ? head.rows : head.columns;
    const int feature = min(first_feature + lane_index(), product.layout.features - 1);
    if (head.scales) {
      feature_scale_ = in_global(static_cast<const float*>(features.scale.data))[feature];
      const Source& scale = tokens.scale;
      const auto* first = static_cast<const float*>(scale.data);
      const Patch corner = tile.patch(product, 0, 1, 0, 1);
      const int64_t start = program.offset(scale, corner.row, corner.column);
      const int64_t stride = product.features_are_columns ? scale.row_stride : scale.column_stride;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = min(32 * i + lane_index(), product.x.columns - 1 - tile.token);
        token_scales_[i] =
            scale.data == nullptr ? scale.constant : in_global(first)[start + token * stride];
      }
    }
    const Source& bias = features.bias;
    if (bias.data == nullptr) return;
    const Patch at = tile.patch(product, feature, 1, 0, 1);
    with_dtype<DType::float32, DType::float16, DType::bfloat16>(bias.dtype, [&](auto dtype) {
      bias_ = load_as(in_global(bias.data), dtype, program.offset(bias, at.row, at.column));
    });
  }

  [[nodiscard]] SIEVELET_DEVICE float bias(int feature) const {
    return __shfl_sync(all_lanes, bias_, feature);
  }
  [[nodiscard]] SIEVELET_DEVICE float feature_scale(int feature) const {
    return __shfl_sync(all_lanes, feature_scale_, feature);
  }
  /// `run` counts 32 tokens, and is the same in every lane.
  [[nodiscard]] SIEVELET_DEVICE float token_scale(int run, int token) const {
    return __shfl_sync(all_lanes, token_scales_[run], token);
  }

 private:
  float bias_ = 0;
  float feature_scale_ = 1;
  float token_scales_[4] = {};
};

/// 2048 rounded values of one warp on their way through shared memory, as rows of `Columns`.
template <int Columns>
struct HalfStaging {
  static constexpr int row_pieces = Columns / piece;
  uint32_t memory;

  /// Where a piece lies. The permutation keeps both 8 rows and 8 neighbours in different banks.
  [[nodiscard]] SIEVELET_DEVICE uint32_t at(int row, int piece_in_row) const {
    const uint32_t index = row * row_pieces + piece_in_row;
    return memory + (index ^ (index >> (row_pieces > 8 ? 4 : 3) & 7)) * 16;
  }

  SIEVELET_DEVICE void store(const Program& program, const Patch& patch) const {
    constexpr int step = 32 / row_pieces;
    const int row = lane_index() / row_pieces;
    const int column = patch.column + lane_index() % row_pieces * piece;
    const int pitch = int(program.out.row_stride) * 2;
    char* to = in_global(static_cast<char*>(program.out.data)) + int64_t{patch.row + row} * pitch +
               int64_t{column} * 2;
    const bool inside = column < min(program.columns, patch.column + patch.columns);
    const int rows_left = inside ? patch.rows - row : 0;
    __syncwarp();
    uint4 pieces[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      pieces[i] = read_words(at(row + i * step, lane_index() % row_pieces));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i * step < rows_left)
        *reinterpret_cast<uint4*>(to + int64_t{i * step} * pitch) = pieces[i];
    }
    __syncwarp();
  }
};

/// Rounds each two neighbouring values to the result's type.
template <int Count>
SIEVELET_DEVICE void round_pairs(DType dtype, const float (&values)[2 * Count],
                                 uint32_t (&pairs)[Count]) {
  with_dtype<DType::float16, DType::bfloat16>(dtype, [&](auto to) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      pairs[i] = encode_pair<decltype(to)::value>(values[2 * i], values[2 * i + 1]);
    }
  });
}

}  // namespace sievelet::cuda

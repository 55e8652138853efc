// A `Shortcut` behind a sparse product, for 16-bit results without zero points. The steps run on
// the sums as the tensor cores left them, and only 16-bit values are rearranged.
#pragma once

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

inline bool has_sparse_shortcut(const Product& product, const Program& program) {
  const Head& head = program.heads[value_pass];
  const bool tokens_jump = product.features_are_columns && head.rows.scale.carries > 0;
  return program.shortcut.applies && is_half(program.out.dtype) && program.out.row_stride >= 0 &&
         !head.corrects_rows && !head.corrects_columns && !tokens_jump;
}

/// Asks the L2 for what a patch's epilogue will read, beyond its `WarpTerms`.
template <bool Short>
SIEVELET_DEVICE void prefetch_for(const Program& program, const Patch& patch) {
  if (Short ? program.shortcut.adds_residual : program.reads_arrays) {
    prefetch_operands(program, patch);
  }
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
    const int64_t offset = program.offset(bias, at.row, at.column);
    bias_dtype_ = bias.dtype;
    // Converting it here would wait for it.
    if (is_half(bias.dtype)) {
      bias_bits_ = in_global(static_cast<const uint16_t*>(bias.data))[offset];
    } else {
      bias_bits_ = in_global(static_cast<const uint32_t*>(bias.data))[offset];
    }
  }

  [[nodiscard]] SIEVELET_DEVICE float bias(int feature) const {
    const float mine = bias_dtype_ == DType::float16    ? from_float16(uint16_t(bias_bits_))
                       : bias_dtype_ == DType::bfloat16 ? from_bfloat16(uint16_t(bias_bits_))
                                                        : __uint_as_float(bias_bits_);
    return __shfl_sync(all_lanes, mine, feature);
  }
  [[nodiscard]] SIEVELET_DEVICE float feature_scale(int feature) const {
    return __shfl_sync(all_lanes, feature_scale_, feature);
  }
  /// `half` counts 64 tokens and `run` 32 within those; both are the same in every lane.
  [[nodiscard]] SIEVELET_DEVICE float token_scale(int half, int run, int token) const {
    return __shfl_sync(all_lanes, half == 0 ? token_scales_[run] : token_scales_[2 + run], token);
  }

 private:
  uint32_t bias_bits_ = 0;
  DType bias_dtype_ = DType::float32;
  float feature_scale_ = 1;
  float token_scales_[4] = {};
};

}  // namespace sievelet::cuda

// When a sparse product has a fused epilogue, and the scales, zero points and bias that it reads.
#pragma once

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

/// Its ops run on the accumulators as the tensor cores left them, and only rounded values of one or
/// two bytes are rearranged.
inline bool fuses_epilogue(const Product& product, const Program& program) {
  const bool tokens_jump = product.features_are_columns && program.fused.rows_jump;
  const bool is_narrow = is_half(program.out.dtype) || program.fused.quantizes;
  const FusedEpilogue& epilogue = program.fused;
  if (epilogue.clamps || (epilogue.adds_residual && is_byte(program.sources[0].dtype))) {
    return false;  // which the sparse kernels have no registers for
  }
  return epilogue.applies && is_narrow && program.out.row_stride >= 0 && !tokens_jump;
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
      load_tokens<DType::float32>(product, program, tile, tokens.scale, token_scales_);
    }
    if (corrects(program)) {
      feature_sum_ = in_global(static_cast<const int32_t*>(features.sum.data))[feature];
      load_tokens<DType::uint8, DType::int8, DType::int32>(product, program, tile,
                                                           tokens.zero_point, zero_points_);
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

  /// For other features of the same tokens.
  SIEVELET_DEVICE void take_features_of(const WarpTerms& other) {
    bias_bits_ = other.bias_bits_;
    feature_scale_ = other.feature_scale_;
    feature_sum_ = other.feature_sum_;
  }

  /// Whether the tokens have zero points. The features' never reach an epilogue.
  static SIEVELET_DEVICE bool corrects(const Program& program) {
    return program.heads[value_pass].corrects_rows || program.heads[value_pass].corrects_columns;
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
  [[nodiscard]] SIEVELET_DEVICE int feature_sum(int feature) const {
    return __shfl_sync(all_lanes, feature_sum_, feature);
  }

  /// Whether all tokens have `token_scale(0, 0, 0)`.
  static SIEVELET_DEVICE bool shares_scale(const Product& product, const Program& program) {
    const Head& head = program.heads[value_pass];
    return (product.features_are_columns ? head.rows : head.columns).scale.data == nullptr;
  }

  // `half` counts 64 tokens and `run` 32 within those; both are the same in every lane.
  [[nodiscard]] SIEVELET_DEVICE float token_scale(int half, int run, int token) const {
    return __shfl_sync(all_lanes, half == 0 ? token_scales_[run] : token_scales_[2 + run], token);
  }
  [[nodiscard]] SIEVELET_DEVICE int zero_point(int half, int run, int token) const {
    return __shfl_sync(all_lanes, half == 0 ? zero_points_[run] : zero_points_[2 + run], token);
  }

 private:
  template <DType... Types, class T>
  static SIEVELET_DEVICE void load_tokens(const Product& product, const Program& program,
                                          const SparseTile& tile, const Source& source,
                                          T (&runs)[4]) {
#pragma unroll
    for (T& value : runs) value = T(source.constant);
    if (source.data == nullptr) return;
    const Patch corner = tile.patch(product, 0, 1, 0, 1);
    const int64_t start = program.offset(source, corner.row, corner.column);
    const int64_t stride = product.features_are_columns ? source.row_stride : source.column_stride;
    with_dtype<Types...>(source.dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = min(32 * i + lane_index(), product.x.columns - 1 - tile.token);
        runs[i] = load_as<T>(in_global(source.data), dtype, start + token * stride);
      }
    });
  }

  uint32_t bias_bits_ = 0;
  DType bias_dtype_ = DType::float32;
  float feature_scale_ = 1;
  int feature_sum_ = 0;
  float token_scales_[4] = {};
  int zero_points_[4] = {};
};

}  // namespace sievelet::cuda

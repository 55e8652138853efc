// From a band's sums to the result. Sum i is of slab i / 16, whose 16 tokens are `mma`'s rows, and
// of features i / 4 % 4 * 8 onwards.
#pragma once

#include "cuda/sparse/sparse_shortcut.cuh"

namespace sievelet::cuda {

template <int Tokens>
struct BandEpilogue {
  const Product& product;
  const Program& program;
  const SparseTile& tile;
  int feature;
  uint32_t staging;  ///< counted from the start of shared memory

  SIEVELET_DEVICE void interpret(const uint32_t (&sums)[Tokens]) const {
    const WarpStaging patch(shared_memory() + staging);
#pragma unroll 1
    for (int chunk = 0; chunk < Tokens / 32; ++chunk) {
      if (tile.token + chunk * 32 >= product.x.columns) break;
      with_constant<Tokens / 16>(2 * chunk + product.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int token = token_in_slab(lane_index() / 4, i / 2 % 2) + i / 16 * 16;
          float& cell =
              at % 2 == 1 ? patch.at<32>(token, feature_of(i)) : patch.at<32>(feature_of(i), token);
          cell = distinct_copy<at>(sums[at / 2 * 32 + i]);
        }
      });
      patch.finish_patch(program, tile.patch(product, feature, bands::features, chunk * 32, 32),
                         tile.split);
    }
  }

  SIEVELET_DEVICE void take_shortcut(const uint32_t (&sums)[Tokens], const WarpTerms& terms,
                                     uint32_t memory) const {
    float values[Tokens];
#pragma unroll
    for (int i = 0; i < Tokens; ++i) values[i] = __uint_as_float(sums[i]);
    if (program.reads_arrays) apply_head(values, terms);
    activate_common(program.shortcut.activation, values);
    if (product.features_are_columns) return store_by_token(values, memory + staging);
    if (paired()) return store_pairs_by_feature(values, memory + staging);
    store_by_feature(values, memory + staging);
  }

 private:
  /// Bytes, which come only in tiles of 128.
  [[nodiscard]] SIEVELET_DEVICE bool paired() const {
    return Tokens == 128 && is_byte(product.x.dtype);
  }

  /// Of `mma`'s row `8 * half + row`.
  [[nodiscard]] SIEVELET_DEVICE int token_in_slab(int row, int half) const {
    return paired() ? 2 * row + half : row + 8 * half;
  }

  static SIEVELET_DEVICE int feature_of(int i) {
    return i / 4 % 4 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  [[nodiscard]] SIEVELET_DEVICE Patch patch_of(int part) const {
    return tile.patch(product, feature, bands::features, part * 64, 64);
  }

  SIEVELET_DEVICE void apply_head(float (&values)[Tokens], const WarpTerms& terms) const {
    float biases[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) biases[j] = terms.bias(feature_of(j / 2 * 4 + j % 2));
    if (!paired()) {
#pragma unroll
      for (int i = 0; i < Tokens; ++i) values[i] += biases[i / 4 % 4 * 2 + i % 2];
      return;
    }
    float scales[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) scales[j] = terms.feature_scale(feature_of(j / 2 * 4 + j % 2));
#pragma unroll
    for (int row = 0; row < Tokens / 8; ++row) {
      const float scale =
          terms.token_scale(row / 4, row / 2 % 2 * 16 + lane_index() / 4 * 2 + row % 2);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& value = values[row / 2 * 16 + j / 2 * 4 + row % 2 * 2 + j % 2];
        value = scaled(value, scale, scales[j], biases[j]);
      }
    }
  }

  SIEVELET_DEVICE void store_by_token(const float (&values)[Tokens], uint32_t memory) const {
    const HalfStaging<32> rows{memory};
    uint32_t pairs[Tokens / 2];
    round_pairs(program.out.dtype, values, pairs);
#pragma unroll
    for (int run = 0; run < Tokens / 8; ++run) {
      const uint32_t* from = pairs + run / 2 * 8 + run % 2;
      store_matrices<false>({from[0], from[2], from[4], from[6]}, [&](int matrix, int row) {
        return rows.at(run / 2 % 4 * 16 + token_in_slab(row, run % 2), matrix);
      });
      if (run % 8 == 7) rows.store(program, patch_of(run / 8));
    }
  }

  SIEVELET_DEVICE void store_by_feature(const float (&values)[Tokens], uint32_t memory) const {
    const HalfStaging<64> rows{memory};
    uint32_t pairs[Tokens / 2];
    round_pairs(program.out.dtype, values, pairs);
#pragma unroll
    for (int run = 0; run < Tokens / 8; ++run) {
      const uint32_t* from = pairs + run / 2 * 8 + run % 2;
      store_matrices<true>({from[0], from[2], from[4], from[6]},
                           [&](int matrix, int row) { return rows.at(8 * matrix + row, run % 8); });
      if (run % 8 == 7) rows.store(program, patch_of(run / 8));
    }
  }

  /// A thread's two rows are neighbouring tokens, which need no transposing.
  SIEVELET_DEVICE void store_pairs_by_feature(const float (&values)[Tokens],
                                              uint32_t memory) const {
    const HalfStaging<64> rows{memory};
    float by_token[Tokens];
#pragma unroll
    for (int i = 0; i < Tokens; ++i) by_token[i] = values[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
    uint32_t pairs[Tokens / 2];
    round_pairs(program.out.dtype, by_token, pairs);
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      const uint32_t start =
          rows.at(feature_of(i / 2 * 4 + i % 2), i / 8 % 4 * 2 + lane_index() / 16);
      write_word(start + lane_index() / 4 % 4 * 4, pairs[i]);
      if (i % 32 == 31) rows.store(program, patch_of(i / 32));
    }
  }
};

}  // namespace sievelet::cuda

// What the 2:4 kernels of every architecture share.
#pragma once

#include "cuda/gemm/dense_tile.cuh"

namespace sievelet::cuda {

/// Calls `body` with x's type, as a compile-time constant.
template <class Body>
SIEVELET_DEVICE void with_two_four_type(const Product& product, Body body) {
  with_dtype<DType::int8, DType::uint8, DType::float16, DType::bfloat16>(product.x.dtype, body);
}

/// A thread's positions for the two instructions of a K step. Floats need half as many, so there
/// both get the same word, and read it from different threads.
template <DType X>
SIEVELET_DEVICE uint2 two_four_positions(uint32_t address) {
  if constexpr (is_half(X)) {
    const uint32_t both = read_word(address);
    return {both, both};
  } else {
    return read_pair(address);
  }
}

/// Takes accumulators that have features along their rows to `DenseAccLayout`, through shared
/// memory. The writers and the readers must synchronise in between.
template <int Features>
struct AccumulatorTransposer {
  static constexpr int row_bytes = two_four::transposed_row_bytes(Features);
  uint32_t memory;

  /// A warp's product of 16 features and 8 tokens.
  SIEVELET_DEVICE void write(int token, int feature, const uint32_t* four) const {
    const uint32_t to = at(token + lane_index() % 4 * 2, feature + lane_index() / 4 * 2);
    write_pair(to, four[0], four[2]);
    write_pair(to + row_bytes, four[1], four[3]);
  }

  /// A warp's chunk of 16 tokens and 32 features.
  SIEVELET_DEVICE void read(int token, int feature, uint32_t* chunk) const {
    const uint32_t from =
        at(token + DenseAccLayout::first_row(), feature + DenseAccLayout::first_column());
#pragma unroll
    for (int i = 0; i < DenseAccLayout::chunk_values; i += 4) {
      const uint4 four = read_words(from + i / piece * 8 * row_bytes + i % piece * 4);
      const uint32_t words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) chunk[DenseAccLayout::accumulator(i + j)] = words[j];
    }
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint32_t at(int token, int feature) const {
    return memory + token * row_bytes + feature * 4;
  }
};

}  // namespace sievelet::cuda

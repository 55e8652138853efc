// The arithmetic of one step of a band, shared by the kernels that read that layout.
#pragma once

#include <utility>

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

/// To a band kernel the columns of x are its tokens, even where it reads them as rows.
inline Product with_tokens_as_columns(Product product) {
  if (product.plan.transposes_x) std::swap(product.x.rows, product.x.columns);
  return product;
}

/// The band kernels have no wider types.
SIEVELET_DEVICE int element_bytes(const Product& product) {
  return is_half(product.x.dtype) ? 2 : 1;
}

SIEVELET_DEVICE bool has_integer_sums(const Product& product) {
  return product.layout.type.accumulator() == DType::int32;
}

/// The logarithm of the number of strips in a band. A tall strip fills several bands.
SIEVELET_DEVICE int strip_doublings(const Product& product) {
  return max(6 - __ffs(product.layout.type.vector), 0);
}

/// Kept columns of one strip in a step.
template <DType X>
inline constexpr int slots_of = 32 / size_of(X);

/// Calls `body` with the activations' type and the number of strips in a band, as constants.
template <class Body>
SIEVELET_DEVICE void with_band_shape(const Product& product, Body body) {
  with_dtype<DType::float16, DType::bfloat16, DType::int8, DType::uint8>(
      product.x.dtype, [&](auto x_type) {
        with_constant<3>(strip_doublings(product), [&](auto doublings) {
          body(x_type, std::integral_constant<int, 1 << decltype(doublings)::value>());
        });
      });
}

/// A lane's share of a step's values: two words for each 8 features.
struct StepValues {
  uint4 halves[2];

  template <DType X>
  SIEVELET_DEVICE void multiply(int eighth, uint32_t* acc, const uint32_t (&x)[4]) const {
    const uint4& half = halves[eighth / 2];
    mma<X>(acc, x, eighth % 2 == 0 ? half.x : half.z, eighth % 2 == 0 ? half.y : half.w);
  }
};

/// Turns words of two tokens by two slots into `mma`'s words of one token by four slots. Rows g
/// and g + 8 of the product are then tokens 2g and 2g + 1.
SIEVELET_DEVICE void separate_token_pairs(uint32_t (&x)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint32_t even = __byte_perm(x[i], x[i + 1], 0x6420);
    x[i + 1] = __byte_perm(x[i], x[i + 1], 0x7531);
    x[i] = even;
  }
}

}  // namespace sievelet::cuda

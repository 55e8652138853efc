// One pass over the rows of an array, between two products: a norm or an activation, then the
// rotation and the quantization that the next product needs.
#pragma once

#include "core/arithmetic.hpp"

namespace sievelet {

/// The widest block of a rotation, which is what a warp holds at 16 values a thread.
inline constexpr int max_rotation = 512;

enum class Norm : uint8_t { none, layer, rms };

/// A row's place in the `[batch, rows, columns]` arrays of a job.
struct RowIndex {
  int32_t batch;
  int32_t row;
};

/// An array of a job. Strides are in elements, and zero along an axis that it broadcasts over.
struct RowArray {
  void* data = nullptr;  ///< null for one that was left out
  DType dtype = DType::float32;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  SIEVELET_INLINE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] SIEVELET_INLINE int64_t start(RowIndex index) const {
    return index.batch * batch_stride + index.row * row_stride;
  }

  /// Of an array with one number for each row.
  [[nodiscard]] SIEVELET_INLINE float number_or(RowIndex index, float otherwise) const {
    return data == nullptr ? otherwise : load_as(data, dtype, start(index));
  }
};

/// A job computes, in float32,
///
///     h = x + residual                                         with a norm
///     y = (norm(h) * weight + bias) * (1 + scale) + shift
///     y = activation(x) * up                                   without one
///     values = quantize(rotate(y))
///
/// h is rounded to `sum_dtype` and written to `sum`; y is rounded to `result_dtype` and written to
/// `out`. Float `values` are only rotated. Bytes in `x` are dequantized first, into float `values`.
struct RowwiseJob {
  int32_t batch = 1;
  int32_t rows = 0;
  int32_t columns = 0;

  RowArray x, residual, up, weight, bias, scale, shift;
  RowArray sum, out, values;

  Op activation = Op::none;
  Norm norm = Norm::none;
  float eps = 0;
  int rotation = 0;

  /// Whether each row's symmetric int8 scale is found, and written to `scales`. Otherwise the
  /// quantization parameters are read from the arrays, or in their absence are the numbers.
  bool is_dynamic = false;
  RowArray scales, zero_points;
  float static_scale = 1;
  float static_zero_point = 0;

  [[nodiscard]] SIEVELET_INLINE RowIndex index_of(int32_t flat_row) const {
    if (batch == 1) return {0, flat_row};
    return {flat_row / rows, flat_row % rows};
  }

  /// As PyTorch promotes the two terms.
  [[nodiscard]] SIEVELET_INLINE DType sum_dtype() const {
    return residual.dtype == x.dtype ? x.dtype : DType::float32;
  }

  [[nodiscard]] SIEVELET_INLINE DType result_dtype() const { return out ? out.dtype : x.dtype; }
};

/// `value` as an array of `dtype` would hold it. Only the 16-bit types change it.
SIEVELET_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::float16) return from_float16(to_float16(value));
  return dtype == DType::bfloat16 ? from_bfloat16(to_bfloat16(value)) : value;
}

/// What makes a Hadamard matrix of +1 and -1 orthogonal.
SIEVELET_INLINE float hadamard_factor(int block) {
  float factor = 1;
  for (; block >= 4; block /= 4) factor *= 0.5F;
  return block == 2 ? factor * 0.70710678F : factor;
}

}  // namespace sievelet

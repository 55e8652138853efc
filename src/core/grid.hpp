// Dynamic quantization: from the range of a group of values to its scale and zero point.
#pragma once

#include "core/arithmetic.hpp"
#include "sievelet/shape.hpp"

namespace sievelet {

/// Always includes zero. Both ends are NaN once a NaN has been seen.
struct Range {
  float low = 0;
  float high = 0;

  SIEVELET_INLINE void include(float value) { include(Range{value, value}); }
  SIEVELET_INLINE void include(Range other) {
    low = smaller(low, other.low);
    high = larger(high, other.high);
  }
};

struct Grid {
  float scale;
  int zero_point;
};

/// A group of zeros gets scale 1. A group with an infinity or a NaN gets scale NaN, so that it
/// stands for NaNs and spoils nothing else.
SIEVELET_INLINE Grid grid_for(Range range, DType dtype, bool symmetric) {
  constexpr float least_normal = 0x1p-126F;
  const float reach = larger(-range.low, range.high);
  float scale = symmetric ? reach / 127 : (range.high - range.low) / 255;
  if (scale == infinity) scale = range.high / 255 - range.low / 255;
  scale = reach == 0 ? 1 : larger(scale, least_normal);
  if (!(reach < infinity)) scale = __builtin_nanf("");
  const float steps_below_zero = symmetric ? 128 : smaller(round_to_grid(-range.low / scale), 255);
  return {scale, lowest_of(dtype) + static_cast<int>(steps_below_zero)};
}

/// Some of an array's axes, walked in row-major order.
struct Axes {
  int rank = 0;
  int64_t count = 1;
  int64_t extents[Shape::max_rank] = {};
  int64_t strides[Shape::max_rank] = {};

  /// Adds an inner axis, merged with the previous one where their strides allow.
  void append(int64_t extent, int64_t stride) {
    count *= extent;
    if (extent == 1) return;
    if (rank == 0 || strides[rank - 1] != extent * stride) extents[rank++] = 1;
    extents[rank - 1] *= extent;
    strides[rank - 1] = stride;
  }

  [[nodiscard]] SIEVELET_INLINE int64_t inner_stride() const {
    return rank == 0 ? 0 : strides[rank - 1];
  }

  [[nodiscard]] SIEVELET_INLINE int64_t offset(int64_t index) const {
    int64_t total = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      total += index % extents[axis] * strides[axis];
      index /= extents[axis];
    }
    return total + index * strides[0];
  }
};

/// Finding a grid for each group of an array's elements.
struct GridSearch {
  const void* x = nullptr;
  DType x_dtype = DType::float32;
  Axes groups = {};
  Axes members = {};

  DType dtype = DType::int8;
  float* scales = nullptr;
  Axes scale_axes = {};
  void* zero_points = nullptr;  ///< null for a symmetric grid
  DType zero_point_dtype = DType::int8;
  Axes zero_point_axes = {};

  SIEVELET_INLINE void publish(int64_t group, Range range) const {
    const Grid grid = grid_for(range, dtype, zero_points == nullptr);
    scales[scale_axes.offset(group)] = grid.scale;
    if (zero_points != nullptr) {
      store_as(zero_points, zero_point_dtype, zero_point_axes.offset(group), grid.zero_point);
    }
  }
};

}  // namespace sievelet

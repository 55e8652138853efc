// A job as the fast row kernel takes it. It is small, since each line of it is a miss in the
// constant cache, and all that can be decided before the launch has been.
#pragma once

#include "cuda/common/ptx.cuh"
#include "plan/rowwise.hpp"

namespace sievelet::cuda {

/// An array whose rows are contiguous.
struct RowPointer {
  uint8_t* data = nullptr;  ///< null for one that was left out
  int32_t row_bytes = 0;
  int32_t batch_bytes = 0;

  SIEVELET_INLINE explicit operator bool() const { return data != nullptr; }

  /// In C++ the compiler would hoist most of this out of the loop over rows, for every array, and
  /// then spill it.
  [[nodiscard]] SIEVELET_DEVICE uint8_t* at(RowIndex index, int column, int size) const {
    uint8_t* address;
    asm("mad.wide.s32 %0, %1, %2, %3;\n"
        "mad.wide.s32 %0, %4, %5, %0;\n"
        "mad.wide.s32 %0, %6, %7, %0;"
        : "=&l"(address)
        : "r"(index.row), "r"(row_bytes), "l"(data), "r"(index.batch), "r"(batch_bytes),
          "r"(column), "r"(size));
    return address;
  }
};

/// The weight and bias, or the scale and shift.
struct RowAffine {
  RowPointer times;
  RowPointer terms;
};

/// Divides by a number that the host knows, without a division.
struct Divider {
  uint64_t multiplier;

  explicit Divider(int divisor) : multiplier(ceil_div(uint64_t{1} << 63, uint64_t(divisor))) {}

  SIEVELET_DEVICE int operator()(uint32_t number) const {
    return static_cast<int>(__umul64hi(uint64_t{number} * 2, multiplier));
  }
};

/// In a `TokenTile`, the second run of tokens starts this many bytes later, in other banks.
inline constexpr int second_run_shift = 64;

/// A block stays within one entry of the batch. It starts at row `block * block_rows`, with a row
/// for each of its groups of threads, and goes on by `step`. A block that transposes ends where the
/// next one starts.
struct ResidentArguments {
  Divider by_blocks;
  Divider by_threads;
  int32_t blocks;  ///< to an entry of the batch
  int32_t block_rows;
  int32_t step;
  int32_t threads;  ///< to a row
  int32_t rows;
  int32_t columns;
  int32_t rotation;

  RowPointer x;
  RowPointer second;  ///< the residual, or `up`
  RowPointer sum, out, values, scales;

  Op activation;
  bool subtracts_mean;
  uint8_t transposed_size;  ///< of an element of feature-major `values`, or else 0
  bool is_dynamic;
  bool has_zero_point;  ///< or is unsigned
  bool is_unsigned;
  bool adds_one;        ///< to the first `times`, which is absent or is the scale
  bool are_float32[2];  ///< the affine parameters; otherwise they are of x's type
  float eps;
  float terms;  ///< in a sum over a row, as `RowGroup` counts them
  float per_term;
  float static_scale;
  RowAffine affines[2];

  int32_t tile_start;  ///< in shared memory
  int32_t tile_pitch;
  int32_t feature_bytes;  ///< from one column of `values` to the next
  float static_zero_point;
  RowArray zero_points;
};

}  // namespace sievelet::cuda

#pragma once

#include "core/program.hpp"

namespace sievelet::cpu {

/// Asks for the lines that an epilogue will write, and for those of its first operand, a few at a
/// time while their sums are worked out. Memory then costs the epilogue no wait.
class Lookahead {
 public:
  /// Asks for nothing.
  Lookahead() = default;

  Lookahead(const Program& program, int32_t row, int32_t column) {
    for (const Source* source : {&program.out, &program.sources[0]}) {
      if (source->data == nullptr || source->column_stride != 1 || source->row_stride == 0)
        continue;
      const int64_t size = size_of(source->dtype);
      arrays_[count_++] = {
          static_cast<const char*>(source->data) + program.offset(*source, row, column) * size,
          source->row_stride * size, size};
    }
  }

  /// Moves on by this many columns, in each of `Rows` rows.
  template <int Rows>
  SIEVELET_INLINE void advance(int columns) {
    for (int i = 0; i < count_; ++i) {
      Array& array = arrays_[i];
      for (int64_t at = 0; at < columns * array.size; at += 64) {
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row)
          __builtin_prefetch(array.next + at + row * array.row_bytes, 0, 2);
      }
      array.next += columns * array.size;
    }
  }

 private:
  struct Array {
    const char* next;
    int64_t row_bytes;
    int64_t size;
  };

  Array arrays_[2] = {};
  int count_ = 0;
};

}  // namespace sievelet::cpu

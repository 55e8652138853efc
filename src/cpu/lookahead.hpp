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
          source->row_stride * size, size, source == &program.out};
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
          ask_for(array.next + at + row * array.row_bytes, array.is_written);
      }
      array.next += columns * array.size;
    }
  }

  /// Moves down by this many rows, of `columns` each.
  SIEVELET_INLINE void descend(int rows, int64_t columns) {
    for (int i = 0; i < count_; ++i) {
      Array& array = arrays_[i];
      for (int row = 0; row < rows; ++row, array.next += array.row_bytes) {
        for (int64_t at = 0; at < columns * array.size; at += 64)
          ask_for(array.next + at, array.is_written);
      }
    }
  }

 private:
  struct Array {
    const char* next;
    int64_t row_bytes;
    int64_t size;
    bool is_written;
  };

  static SIEVELET_INLINE void ask_for(const char* line, bool is_written) {
    if (!is_written) return __builtin_prefetch(line, 0, 2);
#ifdef __x86_64__
    asm volatile("prefetchw (%0)" : : "r"(line));  // which no Highway target lets GCC use
#else
    __builtin_prefetch(line, 1, 2);
#endif
  }

  Array arrays_[2] = {};
  int count_ = 0;
};

}  // namespace sievelet::cpu

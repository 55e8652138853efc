// A `Shortcut` behind a dense product: each step on all of a thread's sums, with no jumps between.
//
// With one or two warps to a scheduler nothing hides an interpreter's branches and loads, so the
// head's terms wait in shared memory, and the residual is asked for before the products.
#pragma once

#include "cuda/common/requantize.cuh"
#include "cuda/linear/dense_tile.cuh"

namespace sievelet::cuda {

inline bool has_dense_shortcut(const Program& program) {
  return program.shortcut.applies && !program.shortcut.rows_jump;
}

/// The head's terms for a tile. With a gate, its terms are those of the second 64 columns.
struct alignas(16) TileTerms {
  struct Side {
    float scale[128];
    int32_t zero_point[128];
    int32_t sum[128];
  };
  Side rows;
  Side columns;
  float biases[128];

  /// Stages row `index` and column `index`.
  SIEVELET_DEVICE void stage(const Program& program, const DenseTile& tile, int index) {
    const bool of_gate = program.gated && index >= blocks::features;
    const Head& head = program.heads[value_pass];
    const int row = min(tile.token + index, program.rows - 1);
    const int column =
        min(tile.column + index - (of_gate ? blocks::features : 0), program.columns - 1);
    // The features' terms are vectors of the weight's, but for the bias.
    const auto of_feature = [&](Source Terms::*term) {
      const void* gate = (program.heads[gate_pass].columns.*term).data;
      return in_global(
          static_cast<const int32_t*>(of_gate ? gate : (head.columns.*term).data))[column];
    };
    const auto of_token = [&](const Source& source) {
      return in_global(static_cast<const int32_t*>(source.data))[row * source.row_stride];
    };
    const Source& token_scale = head.rows.scale;
    const float row_scale =
        token_scale.data == nullptr ? token_scale.constant : __int_as_float(of_token(token_scale));
    const float column_scale = head.scales ? __int_as_float(of_feature(&Terms::scale)) : 1;
    const int column_sum = head.corrects_rows ? of_feature(&Terms::sum) : 0;
    const int column_zero = head.corrects_columns ? of_feature(&Terms::zero_point) : 0;
    const int row_sum = head.corrects_columns ? of_token(head.rows.sum) : 0;
    const Source& zero_point = head.rows.zero_point;
    int row_zero = int(zero_point.constant);
    if (zero_point.data != nullptr) {
      with_dtype<DType::uint8, DType::int8, DType::int32>(zero_point.dtype, [&](auto dtype) {
        row_zero = load_as<int>(zero_point.data, dtype, row * zero_point.row_stride);
      });
    }
    biases[index] = load_bias(program.heads[of_gate ? gate_pass : value_pass].columns.bias, column);
    rows.scale[index] = row_scale, rows.zero_point[index] = row_zero, rows.sum[index] = row_sum;
    columns.scale[index] = column_scale, columns.zero_point[index] = column_zero;
    columns.sum[index] = column_sum;
  }

 private:
  static SIEVELET_DEVICE float load_bias(const Source& bias, int column) {
    float value = 0;
    if (bias.data == nullptr) return value;
    with_dtype<DType::float32, DType::float16, DType::bfloat16>(bias.dtype, [&](auto dtype) {
      value = load_as(in_global(bias.data), dtype, column * bias.column_stride);
    });
    return value;
  }
};
static_assert(sizeof(TileTerms) == blocks::terms_bytes);

/// A thread's pieces: `Rows` rows, 8 apart, in one chunk of each of `Blocks` blocks of weights. A
/// gate needs both blocks, and stores one; `Stored` may say so beforehand.
template <int Rows, int Blocks, int Stored = Blocks>
class DenseShortcut {
 public:
  /// The bits of the sums, by block, row and column.
  using Values = float[Blocks][Rows * piece];

  /// `row` and `column` are those of the thread's first piece within the tile.
  SIEVELET_DEVICE DenseShortcut(const Program& program, const DenseTile& tile, int row, int column)
      : program_(program),
        row_(row),
        column_(column),
        rows_left_(tile.rows(program) - row),
        columns_left_(min(tile.columns, program.columns - tile.column) - column),
        result_row_(tile.token + row),
        result_column_(tile.column + column) {}

  struct Residual {
    uint4 bits[Stored][Rows] = {};
  };

  /// The blocks from `begin` up to `end`.
  SIEVELET_DEVICE void fetch(Residual& residual, int begin = 0, int end = Stored) const {
    if (!program_.shortcut.adds_residual) return;
    for_each_piece<2>(program_.sources[0], 0, [&](int block, int i, const char* address) {
      if (block < begin || block >= end) return;
      residual.bits[block][i] = __ldcs(reinterpret_cast<const uint4*>(address));
    });
  }

  SIEVELET_DEVICE void finish(Values& values, const TileTerms& terms, const Residual& residual,
                              int split = 0) const {
    const Shortcut& shortcut = program_.shortcut;
    apply_head(values, terms);
    if (shortcut.activation != Op::none) {
      if (!program_.gated) activate_common(shortcut.activation, values[0]);
      if constexpr (Blocks > 1) {
        activate_common(shortcut.activation, values[1]);
        if (program_.gated)
          for_each_value(values, [&](int block, int i, float& value) {
            if (block == 0) value *= values[1][i];
          });
      }
    }
    if (shortcut.adds_residual) add(residual, values);
    const auto store = [&](auto size) {
      constexpr int bytes = decltype(size)::value;
      for_each_piece<bytes>(program_.out, split, [&](int block, int i, char* address) {
        put_aligned<bytes>(address, 0, values[block] + i * piece);
      });
    };
    if (shortcut.quantizes) {
#pragma unroll
      for (int block = 0; block < Stored; ++block) requantize(program_, values[block]);
      return store(std::integral_constant<int, 1>());
    }
    with_dtype<DType::float16, DType::bfloat16, DType::float32>(
        program_.out.dtype, [&](auto dtype) {
          constexpr DType to = decltype(dtype)::value;
          if constexpr (to != DType::float32) {
#pragma unroll
            for (int i = 0; i < Stored * Rows; ++i) encode<to>(values[i / Rows] + i % Rows * piece);
          }
          store(std::integral_constant<int, size_of(to)>());
        });
  }

 private:
  template <class Body>
  static SIEVELET_DEVICE void for_each_value(Values& values, Body body) {
#pragma unroll
    for (int i = 0; i < Blocks * Rows * piece; ++i) {
      body(i / (Rows * piece), i % (Rows * piece), values[i / (Rows * piece)][i % (Rows * piece)]);
    }
  }

  /// Those that lie within the result, with their addresses in a matrix of `Size`-byte elements.
  template <int Size, class Body>
  SIEVELET_DEVICE void for_each_piece(const Source& matrix, int split, Body body) const {
    const int pitch = int(matrix.row_stride) * Size;
    char* start = in_global(static_cast<char*>(matrix.data)) + int64_t{result_column_} * Size +
                  int64_t{split * program_.rows + result_row_} * pitch;
#pragma unroll
    for (int r = 0; r < Rows; ++r, start += int64_t{pitch} * 8) {
#pragma unroll
      for (int block = 0; block < Stored; ++block) {
        const int column = block * blocks::features;
        if (8 * r < rows_left_ && column < columns_left_) body(block, r, start + column * Size);
      }
    }
  }

  /// Calls `body` with each value, a term of its row, and two terms of its column.
  template <class T, class Body>
  SIEVELET_DEVICE void with_terms(Values& values, const T* by_row, const T* by_column,
                                  const float* also_by_column, Body body) const {
    T down[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) down[r] = by_row[row_ + 8 * r];
#pragma unroll
    for (int i = 0; i < Blocks * piece; i += 4) {
      const int column = column_ + i / piece * blocks::features + i % piece;
      T across[4];
      float also[4];
      reinterpret_cast<uint4&>(across) = reinterpret_cast<const uint4&>(by_column[column]);
      reinterpret_cast<uint4&>(also) = reinterpret_cast<const uint4&>(also_by_column[column]);
#pragma unroll
      for (int j = 0; j < 4 * Rows; ++j) {
        body(values[i / piece][j / 4 * piece + i % piece + j % 4], down[j / 4], across[j % 4],
             also[j % 4]);
      }
    }
  }

  SIEVELET_DEVICE void apply_head(Values& values, const TileTerms& terms) const {
    const Head& head = program_.heads[value_pass];
    const auto subtract = [](float& sum, int a, int b, float) {
      sum = __uint_as_float(word(sum) - uint32_t(a) * uint32_t(b));
    };
    if (head.corrects_rows) {
      with_terms(values, terms.rows.zero_point, terms.columns.sum, terms.biases, subtract);
    }
    if (head.corrects_columns) {
      with_terms(values, terms.rows.sum, terms.columns.zero_point, terms.biases, subtract);
    }
    if (!head.scales) return;
    with_terms(values, terms.rows.scale, terms.columns.scale, terms.biases,
               [](float& sum, float a, float b, float bias) { sum = scaled(sum, a, b, bias); });
  }

  SIEVELET_DEVICE void add(const Residual& fetched, Values& values) const {
    with_dtype<DType::float16, DType::bfloat16>(program_.sources[0].dtype, [&](auto dtype) {
#pragma unroll
      for (int i = 0; i < Stored * Rows; ++i) {
        const uint4 bits = fetched.bits[i / Rows][i % Rows];
        Piece residual = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                          __uint_as_float(bits.w)};
        decode<decltype(dtype)::value>(residual);
#pragma unroll
        for (int j = 0; j < piece; ++j) values[i / Rows][i % Rows * piece + j] += residual[j];
      }
    });
  }

  const Program& program_;
  int row_;
  int column_;
  int rows_left_;
  int columns_left_;
  int result_row_;
  int result_column_;
};

}  // namespace sievelet::cuda

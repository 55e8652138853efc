// A thread's share of a box of results where the weights are `wgmma`'s A operand, as for 2:4.
#pragma once

#include "cuda/gemm/epilogue/box_fragments.cuh"

namespace sievelet::cuda {

/// Features along the accumulators' rows: a pair of features in each of 16 tokens. The tokens are
/// two neighbours in every 8. The members are those of `PieceFragment`.
class PairFragment {
  static constexpr int pairs = 16;

  /// How many tokens a pair lies below the thread's first.
  static SIEVELET_DEVICE constexpr int token_of(int pair) { return pair / 2 * 8 + pair % 2; }

  /// `read(pair)` gives the bytes of two elements.
  template <int Size, class Read>
  static SIEVELET_DEVICE void gather(BoxSubtile::Residual& residual, Read read) {
#pragma unroll
    for (int i = 0; i < pairs; i += 4) {
      uint4& words = residual[i / 4];
      words = {read(i), read(i + 1), read(i + 2), read(i + 3)};
      if constexpr (Size == 1) words = {words.x | words.y << 16, words.z | words.w << 16};
    }
  }

  /// The bytes of a pair of encoded 8-bit or 16-bit values, in the low end of a word.
  template <int Size>
  static SIEVELET_DEVICE uint32_t bytes_of(const BoxSubtile& subtile, int pair) {
    const int byte = pair % 4 * 2 * Size;
    return word(subtile.values[pair / 4 * piece + byte / 4]) >> byte % 4 * 8;
  }

 public:
  class Direct {
   public:
    SIEVELET_DEVICE Direct(const Program& program, int row, int column)
        : program_(program),
          row_(row),
          column_(column),
          rows_left_(column < program.columns ? program.rows - row : 0) {}

    SIEVELET_DEVICE void fetch(BoxSubtile::Residual& residual) const {
      const Source& source = program_.sources[0];
      is_byte(source.dtype) ? fetch<1>(source, residual) : fetch<2>(source, residual);
    }

    template <int Size>
    SIEVELET_DEVICE void store(const BoxSubtile& subtile) const {
#pragma unroll
      for (int i = 0; i < pairs; ++i) {
        if (token_of(i) >= rows_left_) break;
        if constexpr (Size == 4) {
          *address<float2>(program_.out, i) = {subtile.values[2 * i], subtile.values[2 * i + 1]};
        } else {
          *address<Unsigned<2 * Size>>(program_.out, i) = bytes_of<Size>(subtile, i);
        }
      }
    }

   private:
    template <int Size>
    SIEVELET_DEVICE void fetch(const Source& source, BoxSubtile::Residual& residual) const {
      gather<Size>(residual, [&](int i) -> uint32_t {
        return token_of(i) < rows_left_ ? *address<Unsigned<2 * Size>>(source, i) : 0;
      });
    }

    template <class Pair>
    [[nodiscard]] SIEVELET_DEVICE Pair* address(const Source& matrix, int pair) const {
      const int64_t element = int64_t{row_ + token_of(pair)} * int(matrix.row_stride) + column_;
      return in_global(static_cast<Pair*>(matrix.data)) + (element >> 1);
    }

    const Program& program_;
    int row_;
    int column_;
    int rows_left_;
  };

  struct AccLayout {
    static constexpr int rows = pairs;
    static constexpr int columns = 2;
    static SIEVELET_DEVICE constexpr int at(int row, int column) { return 2 * row + column; }
  };

  static constexpr bool has_integer_sums = false;

  static SIEVELET_DEVICE bool is_tall(bool) { return true; }
  static SIEVELET_DEVICE constexpr int accumulator(int group, int i) {
    return group % 2 * 64 + group / 2 * 32 + i / 4 * 4 + i % 2 * 2 + i / 2 % 2;
  }

  SIEVELET_DEVICE PairFragment(int warp, int lane)
      : row_(lane % 4 * 2), column_(warp % 4 * 16 + lane / 4 * 2) {}

  template <class Terms>
  [[nodiscard]] SIEVELET_DEVICE auto reader(const Terms& terms, int row, int column) const {
    return Reader<Terms>{terms, row + row_, column + column_};
  }

  [[nodiscard]] SIEVELET_DEVICE Direct direct(const Program& program, const DenseTile& tile,
                                              int row, int column) const {
    row += row_;
    pin(row);
    return {program, tile.token + row, tile.column + column + column_};
  }

  template <int Size>
  SIEVELET_DEVICE void fetch(uint32_t box, BoxSubtile::Residual& residual) const {
    gather<Size>(residual, [&](int i) {
      return Size == 1 ? read_half_word(box + offset<Size>(i)) : read_word(box + offset<Size>(i));
    });
  }

  template <int Size>
  SIEVELET_DEVICE void store(uint32_t box, const BoxSubtile& subtile) const {
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      const uint32_t bytes = bytes_of<Size>(subtile, i);
      Size == 1 ? write_half_word(box + offset<Size>(i), bytes)
                : write_word(box + offset<Size>(i), bytes);
    }
  }

 private:
  template <class Terms>
  struct Reader {
    const Terms& terms;
    int row;
    int column;

    template <Term Which>
    SIEVELET_DEVICE void of_rows(TermType<Which> (&values)[pairs]) const {
#pragma unroll
      for (int i = 0; i < pairs; i += 2) {
        copy_two(terms.rows.template of<Which>() + row + token_of(i), values + i);
      }
    }

    template <Term Which>
    SIEVELET_DEVICE void of_columns(TermType<Which> (&values)[2]) const {
      copy_two(terms.template of_columns<Which>() + column, values);
    }

    static SIEVELET_DEVICE void copy_two(const void* from, void* to) {
      *static_cast<uint2*>(to) = *static_cast<const uint2*>(from);
    }
  };

  /// Both swizzles repeat every 8 rows.
  template <int Size>
  [[nodiscard]] SIEVELET_DEVICE uint32_t offset(int pair) const {
    const int row = row_ + pair % 2;
    const uint32_t first =
        Size == 1 ? byte_swizzled(row, column_) : swizzled(row, column_ / 8) + column_ % 8 * 2;
    return first + pair / 2 * 8 * box_side * Size;
  }

  int row_;
  int column_;
};

}  // namespace sievelet::cuda

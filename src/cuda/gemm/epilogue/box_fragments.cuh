// A thread's share of a box of 64 x 64 results, for each way that `wgmma` can lay them out.
//
// A fragment says which accumulator is which of its 32 values, and moves them: to and from the box
// in shared memory, whose rows are swizzled for the TMA, or straight to and from global memory.
#pragma once

#include "cuda/gemm/epilogue/dense_subtile.cuh"

namespace sievelet::cuda {

inline constexpr int box_side = 64;
using BoxSubtile = DenseSubtile<2, 2>;

/// Where the 64-byte swizzle puts a column of a box of bytes.
SIEVELET_DEVICE uint32_t byte_swizzled(int row, int column) {
  return row * 64 + (column ^ (row >> 1 & 3) * 16);
}

/// A fragment's scales and biases, loaded before `apply_head` asks for them.
template <class AccLayout>
class EarlyTerms {
 public:
  template <class Reader>
  SIEVELET_DEVICE explicit EarlyTerms(const Reader& reader) {
    reader.template of_rows<Term::scale>(down_);
    reader.template of_columns<Term::scale>(across_);
    reader.template of_columns<Term::bias>(biases_);
  }

  template <Term Which>
  SIEVELET_DEVICE void of_rows(TermType<Which> (&values)[AccLayout::rows]) const {
#pragma unroll
    for (int i = 0; i < AccLayout::rows; ++i) values[i] = down_[i];
  }

  template <Term Which>
  SIEVELET_DEVICE void of_columns(TermType<Which> (&values)[AccLayout::columns]) const {
#pragma unroll
    for (int i = 0; i < AccLayout::columns; ++i)
      values[i] = Which == Term::bias ? biases_[i] : across_[i];
  }

 private:
  float down_[AccLayout::rows];
  float across_[AccLayout::columns];
  float biases_[AccLayout::columns];
};

/// Tokens along the accumulators' rows: two pieces in each of two tokens.
class PieceFragment {
 public:
  using AccLayout = PieceLayout<2, 2>;
  static constexpr bool has_integer_sums = true;

  /// Whether a warpgroup has 128 tokens and up to two blocks, and not 64 and up to four.
  static SIEVELET_DEVICE bool is_tall(bool ping_pong) { return ping_pong; }
  static SIEVELET_DEVICE constexpr int accumulator(int group, int i) {
    return group * 32 + DenseAccLayout::accumulator(i);
  }

  SIEVELET_DEVICE PieceFragment(int warp, int lane)
      : row_(warp % 4 * 16 + lane / 4), column_(lane % 4 * piece) {}

  /// `row` and `column` are the box's, here within `terms` and below within the tile.
  template <class Terms>
  [[nodiscard]] SIEVELET_DEVICE auto reader(const Terms& terms, int row, int column) const {
    return typename Terms::Reader{terms, row + row_, column + column_};
  }

  [[nodiscard]] SIEVELET_DEVICE DirectStore<2, 2> direct(const Program& program,
                                                         const DenseTile& tile, int row,
                                                         int column) const {
    row += row_;
    pin(row);  // or its addresses would be worked out for the staged path too
    return {program, tile, row, column + column_};
  }

  template <int Size>
  SIEVELET_DEVICE void fetch(uint32_t box, BoxSubtile::Residual& residual) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (Size == 1) {
#pragma unroll
        for (int chunk = 0; chunk < 2; ++chunk) {
          const uint2 words = read_pair(box + byte_offset(r, chunk));
          residual[2 * chunk + r].x = words.x, residual[2 * chunk + r].y = words.y;
        }
      } else {
        const uint4 first = read_words(box + half_offset(r, 0));
        const uint4 second = read_words(box + half_offset(r, 1));
        residual[r] = is_odd() ? second : first;
        residual[2 + r] = is_odd() ? first : second;
      }
    }
  }

  template <int Size>
  SIEVELET_DEVICE void store(uint32_t box, const BoxSubtile& subtile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* mine = subtile.values + i * piece;
      if constexpr (Size == 1) {
        write_pair(box + byte_offset(i % 2, i / 2), word(mine[0]), word(mine[1]));
      } else {
        const float* other = subtile.values + (i ^ 2) * piece;
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) words[j] = word(is_odd() ? other[j] : mine[j]);
        write_words(box + half_offset(i % 2, i / 2), words);
      }
    }
  }

 private:
  /// Odd rows move their second chunk first, which keeps neighbouring rows in different banks.
  [[nodiscard]] SIEVELET_DEVICE bool is_odd() const { return (row_ & 1) != 0; }

  [[nodiscard]] SIEVELET_DEVICE uint32_t half_offset(int r, int turn) const {
    return (swizzled(row_, is_odd() * 4 + column_ / piece) ^ turn * 64) + r * 8 * 128;
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t byte_offset(int r, int chunk) const {
    return (byte_swizzled(row_, column_) ^ chunk * chunk_features) + r * 8 * 64;
  }

  int row_;
  int column_;
};

}  // namespace sievelet::cuda

// How 16-bit results lie in shared memory on their way from a warp's registers.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/common/prefetch.cuh"

namespace sievelet::cuda {

inline constexpr int subtile_tokens = 64;

/// A subtile in shared memory, as rows of `Columns` 16-bit values with the TMA's swizzle.
template <int Columns>
struct StagedSubtile {
  static constexpr int row_pieces = Columns / piece;
  uint32_t memory;

  /// `below` is a multiple of 8 more rows, after which the swizzle repeats.
  [[nodiscard]] SIEVELET_DEVICE uint32_t at(int row, int piece_in_row, int below = 0) const {
    const uint32_t start = memory + row * row_pieces * 16;
    return (start ^ (start >> 3 & (row_pieces - 1) * 16) ^ piece_in_row * 16) +
           below * row_pieces * 16;
  }

  /// Calls `body` for each of this lane's pieces of `Rows` rows: with its number, its addresses
  /// here and in a `matrix` of `Size`-byte elements, and whether it lies within that.
  template <int Rows, int Size, class Body>
  SIEVELET_DEVICE void for_each_piece(const Program& program, const Source& matrix,
                                      const Patch& subtile, Body body) const {
    constexpr int step = 32 / row_pieces;
    const int row = lane_index() / row_pieces;
    const int column = subtile.column + lane_index() % row_pieces * piece;
    const int pitch = int(matrix.row_stride) * Size;
    char* start = in_global(static_cast<char*>(matrix.data)) + int64_t{subtile.row + row} * pitch +
                  int64_t{column} * Size;
    const int rows_left = column < program.columns ? subtile.rows - row : 0;
#pragma unroll
    for (int below = 0; below < Rows; below += step) {
      body(below / step, at(row + below, lane_index() % row_pieces), start + int64_t{below} * pitch,
           below < rows_left);
    }
  }
};

/// Stores a feature-major subtile to a `matrix` whose rows may start anywhere, or loads it. A
/// warp's access is 32 neighbouring elements, so it still touches few sectors.
template <bool Stores, class Element>
SIEVELET_DEVICE void move_elements(const Program& program, const Source& matrix, const Patch& place,
                                   uint32_t memory) {
  constexpr int batch = 8;  // rows in flight together, and the period of the swizzle
  const int pitch = int(matrix.row_stride) * int{sizeof(Element)};
  const int column = place.column + lane_index();
  const bool inside[2] = {column < program.columns, column + 32 < program.columns};
  char* row = in_global(static_cast<char*>(matrix.data)) + int64_t{place.row} * pitch +
              int64_t{column} * int{sizeof(Element)};
  uint32_t staged = memory + lane_index() * 2;
#pragma unroll 1
  for (int left = place.rows; left > 0; left -= batch) {
    const auto for_each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        const int r = i / 2;
        body(i, (staged ^ i % 2 * 64 ^ r * 16) + r * 128,
             reinterpret_cast<Element*>(row + int64_t{r} * pitch) + i % 2 * 32,
             r < left && inside[i % 2]);
      }
    };
    uint32_t elements[2 * batch];
    for_each([&](int i, uint32_t shared, Element* global, bool exists) {
      elements[i] = Stores ? read_half_word(shared) : exists ? *global : 0;
    });
    for_each([&](int i, uint32_t shared, Element* global, bool exists) {
      if (!Stores) write_half_word(shared, elements[i]);
      if (Stores && exists) *global = Element(elements[i]);
    });
    row += int64_t{batch} * pitch;
    staged += batch * 128;
  }
}

/// Stores four 8 x 8 matrices of 16-bit values, or loads them. `address_of(matrix, row)` says
/// where.
template <bool Stores, bool Transposed, class AddressOf>
SIEVELET_DEVICE void move_matrices(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d,
                                   AddressOf address_of) {
  if constexpr (Stores) {
    store_matrices<Transposed>({a, b, c, d}, address_of);
  } else {
    uint32_t four[4];
    const uint32_t row = address_of(lane_index() / 8, lane_index() % 8);
    Transposed ? load_matrices_transposed(four, row) : load_matrices(four, row);
    a = four[0], b = four[1], c = four[2], d = four[3];
  }
}

/// How a thread's values of a subtile are staged: in pairs, each of which is two values `Gap`
/// apart. `move(stores, pairs, memory, subtile)` stores them in subtile `subtile` from `memory` on,
/// or loads them.
template <int Gap, class Move>
struct PairOrder {
  Move move;

  static SIEVELET_DEVICE constexpr int value_at(int pair, int half) {
    return pair / Gap * 2 * Gap + pair % Gap + half * Gap;
  }
};

template <int Gap, class Move>
SIEVELET_DEVICE PairOrder<Gap, Move> pair_order(Move move) {
  return {move};
}

}  // namespace sievelet::cuda

// The two GPU formats that are made of blocks: 64 features by one K step, which is 128 bytes of a
// token. The blocks of a feature follow one another. docs/formats.md draws both.
#pragma once

#include "weights/layout.hpp"

namespace sievelet {

/// A 2:4 block holds its kept values and then their positions, as the sparse tensor cores take
/// them.
namespace two_four {
/// Four columns of 16 bytes, each of which goes down all 64 rows. An instruction takes two.
inline constexpr int column_bytes = blocks::features * 16;
inline constexpr int value_bytes = 4 * column_bytes;

/// The positions are one word for each thread of a warpgroup, and two for int8.
SIEVELET_INLINE constexpr int position_bytes(DType element) { return is_half(element) ? 4 : 8; }
SIEVELET_INLINE constexpr int block_bytes(DType element) {
  return value_bytes + 128 * position_bytes(element);
}

/// A token's accumulators in shared memory, padded so that neither side has bank conflicts.
SIEVELET_INLINE constexpr int transposed_row_bytes(int features) { return (features + 4) * 4; }

/// The row that holds a feature. A thread has rows 8 apart, and so gets neighbouring features.
constexpr int row_of(int feature) {
  return (feature & ~15) | (feature & 1) << 3 | (feature >> 1 & 7);
}
}  // namespace two_four

/// How such a weight advances along K.
struct BlockSteps {
  int columns;  ///< of K in a step
  int count;
  int block_bytes;

  template <class Format>
  static SIEVELET_INLINE BlockSteps in(const Layout& layout) {
    if constexpr (std::is_same_v<Format, TwoFourLayout>) {
      const DType element = layout.type.element;
      const int count =
          is_half(element) ? ceil_div(layout.depth, depth_tile / 2) : layout.depth_tiles();
      return {depth_tile >> is_half(element), count, two_four::block_bytes(element)};
    } else {
      static_assert(std::is_same_v<Format, BlocksLayout>);
      return {depth_tile, layout.depth_tiles(), blocks::bytes};
    }
  }

  static BlockSteps of(const Layout& layout) {
    return layout.is<TwoFourLayout>() ? in<TwoFourLayout>(layout) : in<BlocksLayout>(layout);
  }

  /// Of the first block that holds `feature`, counted from `Layout::values`.
  [[nodiscard]] SIEVELET_INLINE int64_t offset(int feature) const {
    return int64_t{feature / blocks::features} * count * block_bytes;
  }

  /// A pipeline stage is the tokens, then the weights, and starts where the swizzle does.
  [[nodiscard]] SIEVELET_INLINE int stage_bytes(int tokens, int features) const {
    return round_up(tokens * depth_tile + features / blocks::features * block_bytes, 1024);
  }
};

}  // namespace sievelet

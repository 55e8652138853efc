// The shared memory of each pipelined kernel, which the planner sizes and the kernel carves up.
#pragma once

#include "weights/layout.hpp"

namespace sievelet {

/// Room for a warp of a sparse kernel to rearrange 1024 sums into pieces.
inline constexpr int least_staging_bytes = 5120;
/// Room for all of its rounded values, so that it need not wait for one store to make the next.
inline constexpr int most_staging_bytes = 8192;

namespace blocks {
SIEVELET_INLINE constexpr int stage_bytes(int tokens, int tile_features) {
  return (tokens + tile_features) * depth_tile;
}
/// A tile's scales, zero points, sums and biases.
SIEVELET_INLINE constexpr int terms_bytes(int tile_features) {
  return (3 * 128 + 4 * tile_features) * 4;
}
/// 8 features of ones, whose product with a token is its sum.
inline constexpr int ones_bytes = 8 * 32;
SIEVELET_INLINE constexpr int sm80_stages(int tokens) { return tokens > 32 ? 3 : 4; }
}  // namespace blocks

namespace bands {
/// 128 bytes of tokens in each row of a tile of K, and the rows that empty slots read.
inline constexpr int box_bytes = (depth_tile + zero_rows) * 128;

/// On Hopper a stage is its boxes of x, some steps' values, their rows, and the offsets of its
/// bands in two tiles of K. Warps read up to a step's rows past the last.
inline constexpr int offset_bytes = 128;
SIEVELET_INLINE constexpr int stage_bytes(int boxes, int steps, int row_bytes) {
  return boxes * box_bytes + round_up(steps * (step_bytes + row_bytes) + offset_bytes, 1024);
}

/// Stages that are transposed take twice the barriers.
inline constexpr int most_transposing_stages = 8;

/// On sm_80 a stage is boxes alone, and each warp has a ring of steps: values, then rows.
inline constexpr int ring_step_bytes = step_bytes + 128;
inline constexpr int ring_steps = 6;
inline constexpr int ring_bytes = ring_steps * ring_step_bytes;
static_assert(ring_bytes >= least_staging_bytes);

/// The kernel for small products keeps a band's sums for 64 tokens, for each share of the steps.
inline constexpr int small_share_bytes = features * 64 * 4;
inline constexpr int most_small_warps = 16;
/// The warps that take one share together, each for some of the band's features.
SIEVELET_INLINE constexpr int small_parts(int strip) { return strip == 8 ? 4 : 2; }
}  // namespace bands

namespace gather {
SIEVELET_INLINE constexpr int stage_bytes(int tokens, int strip) {
  return slots * (tokens + strip) * 2;
}
}  // namespace gather

namespace balanced {
/// Lanes that read one line of tokens together, and the entries that they take at a time.
inline constexpr int team_size = 8;
inline constexpr int line_bytes = 16 * team_size;
inline constexpr int teams = 32;
inline constexpr int most_rows = 128;
inline constexpr int resident_blocks = 4;  ///< on one processor
}  // namespace balanced

}  // namespace sievelet

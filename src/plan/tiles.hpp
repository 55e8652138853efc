// The shared memory of each pipelined kernel, which the planner sizes and the kernel carves up.
#pragma once

#include "plan/layout.hpp"

namespace sievelet {

/// Room for a warp to rearrange 1024 sums into pieces.
inline constexpr int warp_staging_bytes = 5120;
/// The same where its rows are 32 sums wide.
inline constexpr int band_staging_bytes = 4608;

namespace blocks {
SIEVELET_INLINE constexpr int stage_bytes(int tokens, int tile_features) {
  return (tokens + tile_features) * depth_tile;
}
/// A tile's scales, zero points, sums and biases.
inline constexpr int terms_bytes = 7 * 128 * 4;
inline constexpr int persistent_bytes = 192 << 10;  ///< of stages
inline constexpr int persistent_term_stages = 4;
SIEVELET_INLINE constexpr int sm80_stages(int tokens) { return tokens > 32 ? 3 : 4; }
}  // namespace blocks

namespace bands {
/// A stage is one or two halves of 128 bytes of tokens.
inline constexpr int half_bytes = (depth_tile + zero_rows) * 128;
/// A step in a warp's ring: its values, then its rows.
inline constexpr int ring_step_bytes = step_bytes + 128;
inline constexpr int ring_steps = 6;
inline constexpr int ring_bytes = ring_steps * ring_step_bytes;

/// On sm_80 a warp stages its sums in its ring, which leaves two stages in 99 KB.
SIEVELET_INLINE constexpr int warp_bytes(bool hopper) {
  return ring_bytes + (hopper ? band_staging_bytes : 0);
}
static_assert(ring_bytes >= band_staging_bytes);
}  // namespace bands

namespace gather {
SIEVELET_INLINE constexpr int stage_bytes(int tokens, int strip) {
  return slots * (tokens + strip) * 2;
}
}  // namespace gather

}  // namespace sievelet

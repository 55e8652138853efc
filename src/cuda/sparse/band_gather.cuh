// Gathering x for a band straight from global memory, as the kernels without a pipeline do.
#pragma once

#include "cuda/sparse/band_step.cuh"

namespace sievelet::cuda {

struct Step {
  uint32_t number;
  uint32_t tile;  ///< of K
};

/// `place` counts the steps band by band.
SIEVELET_DEVICE Step listed_step(const Product& product, uint32_t place) {
  const auto listed = weight_array<bands::Step>(product, product.layout.bands().band_steps)[place];
  return {place + listed.distance, listed.tile};
}

SIEVELET_DEVICE Step step_in_lane(Step mine, int lane) {
  return {__shfl_sync(all_lanes, mine.number, lane), __shfl_sync(all_lanes, mine.tile, lane)};
}

SIEVELET_DEVICE const uint4* values_of(const Product& product, Step step) {
  return weight_array<uint4>(product,
                             product.layout.values + size_t{step.number} * bands::step_bytes);
}

/// Rows of x that `mma` wants from one lane, for one strip in one step.
template <DType X>
inline constexpr int lane_rows = slots_of<X> / 4;

/// Which rows those are. They are read early, so that a step waits for nothing but its gather.
template <DType X>
class LaneSlots {
 public:
  LaneSlots() = default;
  SIEVELET_DEVICE LaneSlots(const Product& product, Step step, int strip, int strips)
      : tile_(step.tile) {
    const auto* pairs =
        weight_array<uint16_t>(product, product.layout.bands().indices +
                                            (size_t{step.number} * strips + strip) * slots_of<X>);
#pragma unroll
    for (int i = 0; i < lane_rows<X> / 2; ++i) pairs_[i] = pairs[4 * i + lane_index() % 4];
  }

  [[nodiscard]] SIEVELET_DEVICE bool is_empty(int i) const { return in_tile(i) >= depth_tile; }
  [[nodiscard]] SIEVELET_DEVICE uint32_t row(int i) const {
    return tile_ * depth_tile + in_tile(i);
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint32_t in_tile(int i) const {
    return i % 2 == 0 ? pairs_[i / 2] & 0xFF : pairs_[i / 2] >> 8;
  }

  uint32_t tile_;
  uint32_t pairs_[lane_rows<X> / 2];
};

/// Two neighbouring tokens as `mma` takes them, for the product's rows g and g + 8. `word_in(i)`
/// has them in row i: bytes in its lower half, or with `upper` in the other.
template <DType X, class WordIn>
SIEVELET_DEVICE void arrange_pair(uint32_t (&to)[4], bool upper, WordIn word_in) {
#pragma unroll
  for (int run = 0; run < lane_rows<X> / 2; ++run) {
    const uint32_t first = word_in(2 * run);
    const uint32_t second = word_in(2 * run + 1);
    if constexpr (size_of(X) == 1) {
      to[run] = __byte_perm(first, second, upper ? 0x7632 : 0x5410);
    } else {
      to[2 * run] = __byte_perm(first, second, 0x5410);
      to[2 * run + 1] = __byte_perm(first, second, 0x7632);
    }
  }
  if constexpr (size_of(X) == 1) separate_token_pairs(to);
}

}  // namespace sievelet::cuda

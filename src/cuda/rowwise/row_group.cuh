// The threads that share a row, and reductions across them.
#pragma once

#include "cuda/rowwise/quantizer.cuh"

namespace sievelet::cuda {

/// A power of two of a warp's lanes, or all the warps of a block. Every thread gets each result,
/// and the order of a sum is fixed.
class RowGroup {
 public:
  /// Each reduction has its own shared memory, so that one barrier is enough.
  enum Slot : uint8_t { mean, variance, reach, slots };

  SIEVELET_DEVICE explicit RowGroup(int threads) : threads_(threads) {}

  [[nodiscard]] SIEVELET_DEVICE float sum(float value, Slot slot) const {
    value = across_lanes(value, threads_, [](float a, float b) { return a + b; });
    if (threads_ <= 32) return value;
    value = exchange(value, slot);
    return across_lanes(value, 32, [](float a, float b) { return a + b; });
  }

  /// The largest of some magnitudes, as a `Quantizer` takes it.
  [[nodiscard]] SIEVELET_DEVICE uint32_t largest(float magnitude) const {
    if (threads_ < 32) return as_reach(across_lanes(magnitude, threads_, larger));
    const uint32_t most = __reduce_max_sync(all_lanes, as_reach(magnitude));
    if (threads_ == 32) return most;
    return __reduce_max_sync(all_lanes, word(exchange(bits_as<float>(most), reach)));
  }

 private:
  template <class Combine>
  SIEVELET_DEVICE static float across_lanes(float value, int lanes, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < lanes) value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
    }
    return value;
  }

  /// Gives lane `i` the value of warp `i`, or zero past the last warp.
  [[nodiscard]] SIEVELET_DEVICE float exchange(float value, Slot slot) const {
    __shared__ float of_warps[slots][32];
    if (lane_index() == 0) of_warps[slot][threadIdx.x / 32] = value;
    __syncthreads();
    return lane_index() < threads_ / 32 ? of_warps[slot][lane_index()] : 0;
  }

  const int threads_;
};

}  // namespace sievelet::cuda

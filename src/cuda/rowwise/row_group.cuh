// The threads that share a row, and reductions across them.
#pragma once

#include "cuda/rowwise/quantizer.cuh"

namespace sievelet::cuda {

/// A power of two of a warp's lanes, or whole warps. Every thread gets each result, and the order
/// of a sum is fixed. Groups of several warps must take part together with the rest of their block.
class RowGroup {
 public:
  SIEVELET_DEVICE explicit RowGroup(int threads, int index = 0)
      : threads_(threads), source_(index * threads / 32 + lane_index()) {}

  /// How many times `sum` counts each value.
  SIEVELET_INLINE static int repeats(int threads) { return threads < 32 ? 32 / threads : 1; }

  [[nodiscard]] SIEVELET_DEVICE float sum(float value) {
    const auto plus = [](float a, float b) { return a + b; };
    value = across_lanes(value, min(threads_, 32), plus);
    return threads_ <= 32 ? value : across_lanes(exchange(value), 32, plus);
  }

  /// The largest of some magnitudes, as a `Quantizer` takes it.
  [[nodiscard]] SIEVELET_DEVICE uint32_t largest(float magnitude) {
    if (threads_ < 32) return as_reach(across_lanes(magnitude, threads_, larger));
    const uint32_t most = __reduce_max_sync(all_lanes, as_reach(magnitude));
    if (threads_ == 32) return most;
    return __reduce_max_sync(all_lanes, word(exchange(bits_as<float>(most))));
  }

 private:
  /// At distances beyond the group a lane meets itself, which is cheaper than a branch.
  template <class Combine>
  SIEVELET_DEVICE static float across_lanes(float value, int lanes, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      value = combine(value, __shfl_xor_sync(all_lanes, value, distance & (lanes - 1)));
    }
    return value;
  }

  /// Gives lane `i` the value of the group's warp `i`, or zero past its last. Two buffers take
  /// turns, so that one barrier is enough.
  [[nodiscard]] SIEVELET_DEVICE float exchange(float value) {
    __shared__ float of_warps[2 * 32];
    buffer_ ^= 32;
    if (lane_index() == 0) of_warps[buffer_ + threadIdx.x / 32] = value;
    __syncthreads();
    return lane_index() < threads_ / 32 ? of_warps[buffer_ + source_] : 0;
  }

  const int threads_;
  const int source_;  ///< the warp whose value this lane gets
  int buffer_ = 0;
};

}  // namespace sievelet::cuda

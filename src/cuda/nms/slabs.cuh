// Which of 32 cores another may touch, by four look-ups in place of 32 tests.
#pragma once

#include "core/arithmetic.hpp"
#include "cuda/nms/team.cuh"

namespace sievelet::cuda {

/// The cores' extent is cut into slabs along each axis. For each edge and slab, a mask has the
/// cores whose edge lies on the near side of that slab. The map to slabs never falls, whatever the
/// numbers, so no core that touches is missed.
class SlabMasks {
 public:
  static constexpr int slabs = nms_threads / 4;
  /// By edge: left, top, right, bottom.
  using Shared = uint32_t[4][slabs];

  /// For the whole block, which it synchronises.
  SIEVELET_DEVICE SlabMasks(const Core (&cores)[nms_group], Shared& masks)
      : masks_(masks),
        x_(cores[lane_index()].left, cores[lane_index()].right),
        y_(cores[lane_index()].top, cores[lane_index()].bottom) {
    const int edge = threadIdx.x / slabs;
    const int first = threadIdx.x % slabs - lane_index();
    const int mine = (edge % 2 == 0 ? x_ : y_).slab_of((&cores[lane_index()].left)[edge]);
#pragma unroll 4
    for (int slab = first; slab < first + 32; ++slab) {
      const uint32_t mask = __ballot_sync(all_lanes, edge < 2 ? mine <= slab : mine >= slab);
      if (lane_index() == 0) masks[edge][slab] = mask;
    }
    __syncthreads();
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t near(const Core& other) const {
    return masks_[0][x_.slab_of(other.right)] & masks_[1][y_.slab_of(other.bottom)] &
           masks_[2][x_.slab_of(other.left)] & masks_[3][y_.slab_of(other.top)];
  }

 private:
  struct Axis {
    float start;
    float reciprocal;  ///< of the length

    /// From each lane's edges. Those that are not finite have no say.
    SIEVELET_DEVICE Axis(float low, float high) {
      if (!isfinite(high - low)) low = infinity, high = -infinity;
      for (int distance = 16; distance > 0; distance /= 2) {
        low = fminf(low, __shfl_xor_sync(all_lanes, low, distance));
        high = fmaxf(high, __shfl_xor_sync(all_lanes, high, distance));
      }
      start = low;
      reciprocal = __frcp_rn(high - low);
    }

    /// NaN saturates to the first slab.
    [[nodiscard]] SIEVELET_DEVICE int slab_of(float place) const {
      const float share = __saturatef((place - start) * reciprocal);
      return __float_as_uint(fused(share, slabs - 1, rounder)) % slabs;
    }
  };

  const Shared& masks_;
  Axis x_;
  Axis y_;
};

}  // namespace sievelet::cuda

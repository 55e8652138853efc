// The blocks that work on one image together, as a cluster or within a cooperative launch.
#pragma once

#include <cuda/atomic>

#include "core/nms_image.hpp"
#include "core/workspace.hpp"
#include "cuda/common/ptx.cuh"
#include "plan/nms.hpp"

namespace sievelet::cuda {

inline constexpr int nms_threads = 1024;

template <class T>
using DeviceAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;

class Team {
 public:
  /// Places in the array of counters.
  enum Counter {
    arrivals = 0,
    kept_after_wave = 32,
    unbinned = 34,
    binned = 35,
    lists = NmsPlan::fixed_counters
  };

  SIEVELET_DEVICE Team(const NmsPlan& plan, std::byte* scratch)
      : plan(plan),
        index(blockIdx.x / plan.team_size),
        rank(blockIdx.x % plan.team_size),
        scratch_(scratch + index * plan.team_bytes) {}

  template <class T>
  [[nodiscard]] SIEVELET_DEVICE T* array(size_t offset) const {
    return in_global(array_at<T>(scratch_, offset));
  }
  [[nodiscard]] SIEVELET_DEVICE int32_t* counters() const { return array<int32_t>(plan.counters); }

  [[nodiscard]] SIEVELET_DEVICE int size() const { return plan.team_size; }
  [[nodiscard]] SIEVELET_DEVICE int threads() const { return size() * nms_threads; }
  /// Warps are dealt out to the blocks in turn, so that a little work still spreads widely.
  [[nodiscard]] SIEVELET_DEVICE int thread() const {
    return (threadIdx.x / 32 * size() + rank) * 32 + lane_index();
  }

  SIEVELET_DEVICE void synchronize() {
#if __CUDA_ARCH__ >= 900
    if (plan.clustered) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
    if (size() == 1) return;
    expected_ += size();
    if (threadIdx.x == 0) {
      const DeviceAtomic<int32_t> arrived(counters()[arrivals]);
      arrived.fetch_add(1, ::cuda::memory_order_release);
      while (int32_t(arrived.load(::cuda::memory_order_acquire) - expected_) < 0) {
      }
    }
    __syncthreads();
  }

  const NmsPlan& plan;
  const int index;
  const int rank;

 private:
  std::byte* scratch_;
  uint32_t expected_ = 0;
};

/// Takes one place from `counter` for each lane in `lanes`, with a single atomic.
SIEVELET_DEVICE int claim_place(int32_t* counter, unsigned lanes) {
  const int leader = __ffs(lanes) - 1;
  const int first = lane_index() == leader ? atomicAdd(counter, __popc(lanes)) : 0;
  return __shfl_sync(lanes, first, leader) + __popc(lanes & ((1U << lane_index()) - 1));
}

}  // namespace sievelet::cuda

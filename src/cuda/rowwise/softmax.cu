// Softmax: a warp or a block sweeps each row three times, the later ones from the cache.
#include <algorithm>

#include "cuda/common/launch.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;
constexpr int warps = threads / 32;

/// Up to here a warp's few loads finish sooner than a block's barriers.
constexpr int64_t longest_warp_row = 512;

/// Every thread of the team gets the same result.
template <int Team, class Combine>
SIEVELET_DEVICE float across_team(float value, Combine combine) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  if constexpr (Team > 32) {
    __shared__ float of_warps[warps];
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();
  }
  return value;
}

template <int Team, DType Type>
SIEVELET_DEVICE void softmax_row(const Softmax& job, int64_t row) {
  const int64_t start = job.x.starts.offset(row);
  const auto sweep = [&](auto visit) {
#pragma unroll 4
    for (int64_t i = threadIdx.x % Team; i < job.length; i += Team) {
      visit(i, load_as(job.x.data, Type, start + i * job.x.stride));
    }
  };
  float largest = -infinity;
  sweep([&](int64_t, float x) { largest = larger(largest, x); });
  largest = across_team<Team>(largest, [](float a, float b) { return larger(a, b); });
  float sum = 0;
  sweep([&](int64_t, float x) { sum += softmax_term(x, largest); });
  const float share = 1 / across_team<Team>(sum, [](float a, float b) { return a + b; });
  const int64_t target = job.y.starts.offset(row);
  sweep([&](int64_t i, float x) {
    store_as(job.y.data, Type, target + i * job.y.stride, softmax_term(x, largest) * share);
  });
}

template <int Team>
__global__ void __launch_bounds__(threads) softmax_kernel(const __grid_constant__ Softmax job) {
  constexpr int teams = threads / Team;
  begin_pass();
  for (int64_t row = int64_t{blockIdx.x} * teams + threadIdx.x / Team; row < job.x.starts.count;
       row += int64_t{gridDim.x} * teams) {
    with_dtype<DType::float32, DType::float16, DType::bfloat16>(
        job.dtype, [&](auto dtype) { softmax_row<Team, decltype(dtype)::value>(job, row); });
  }
}

}  // namespace

void softmax(const Context& context, const Softmax& job) {
  const int64_t rows = std::min<int64_t>(job.x.starts.count, INT32_MAX);
  if (job.length <= longest_warp_row) {
    launch<softmax_kernel<32>>(context, {ceil_div(rows, warps), threads}, job);
  } else {
    launch<softmax_kernel<threads>>(context, {rows, threads}, job);
  }
}

}  // namespace sievelet::cuda

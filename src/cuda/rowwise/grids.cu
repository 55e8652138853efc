// Scales and zero points along any axes: the range of each part of each group, then their union.
#include "cuda/common/launch.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;

SIEVELET_DEVICE Range across_warp(Range range) {
  for (int distance = 16; distance > 0; distance /= 2) {
    range.include({__shfl_xor_sync(all_lanes, range.low, distance),
                   __shfl_xor_sync(all_lanes, range.high, distance)});
  }
  return range;
}

/// A worker is a thread where neighbouring groups are neighbours in memory, and else a warp.
__global__ void __launch_bounds__(threads) ranges_kernel(const __grid_constant__ GridSearch search,
                                                         int64_t parts, int lanes, Range* ranges) {
  const int64_t worker = (int64_t{blockIdx.x} * threads + threadIdx.x) / lanes;
  const int64_t group = worker % search.groups.count;
  const int64_t part = worker / search.groups.count;
  begin_pass();
  if (part >= parts) return;

  const int64_t start = search.groups.offset(group);
  const int64_t first = part * lanes + threadIdx.x % lanes;
  Range range;
  with_dtype<DType::float32, DType::float16, DType::bfloat16>(search.x_dtype, [&](auto dtype) {
    const auto scan = [&](auto offset_of) {
#pragma unroll 8
      for (int64_t member = first; member < search.members.count; member += parts * lanes) {
        range.include(load_as(search.x, decltype(dtype)::value, start + offset_of(member)));
      }
    };
    if (search.members.rank > 1) return scan([&](int64_t i) { return search.members.offset(i); });
    scan([&](int64_t i) { return i * search.members.strides[0]; });
  });
  if (lanes > 1) range = across_warp(range);
  if (threadIdx.x % lanes > 0) return;
  if (parts == 1) return search.publish(group, range);
  ranges[group * parts + part] = range;
}

__global__ void __launch_bounds__(threads)
    publish_kernel(const __grid_constant__ GridSearch search, int64_t parts, const Range* ranges) {
  const int64_t group = int64_t{blockIdx.x} * (threads / 32) + warp_index();
  begin_pass();
  if (group >= search.groups.count) return;
  Range range;
#pragma unroll 8
  for (int64_t part = lane_index(); part < parts; part += 32) {
    range.include(ranges[group * parts + part]);
  }
  range = across_warp(range);
  if (lane_index() == 0) search.publish(group, range);
}

}  // namespace

void find_grids(const Context& context, const GridSearch& search, Range* ranges) {
  const int64_t groups = search.groups.count;
  const int64_t parts = range_parts(search);
  const int lanes = search.groups.inner_stride() == 1 ? 1 : 32;
  launch<ranges_kernel>(context, {ceil_div(groups * parts * lanes, threads), threads}, search,
                        parts, lanes, ranges);
  if (parts == 1) return;
  launch<publish_kernel>(context, {ceil_div(groups, threads / 32), threads}, search, parts,
                         static_cast<const Range*>(ranges));
}

}  // namespace sievelet::cuda

// Sorting keys inside the engine's one launch, where CUB's device sorts cannot go: they need the
// count on the host, and take longer to launch than a detector's boxes take to sort.
//
// Keys are distinct, so a key's place is the number of lesser ones. Each pass finds that number
// among 32 runs: a lane for each of 32 keys, a warp for each run.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/nms/collect.cuh"

namespace sievelet::cuda {

struct SortShared {
  Key keys[nms_threads];
  int32_t lesser[32][33];
};

/// Adds up the warps' counts, and moves the block's 32 keys to their places from `first` on.
SIEVELET_DEVICE void move_keys(SortShared& shared, int lesser, const Key& key, bool real,
                               Key* first) {
  const int warp = threadIdx.x / 32;
  shared.lesser[warp][lane_index()] = lesser;
  __syncthreads();
  const int place = __reduce_add_sync(all_lanes, shared.lesser[lane_index()][warp]);
  if (real && lane_index() == warp) first[place] = key;
  __syncthreads();
}

/// Makes sorted runs of a block's width, by comparing every pair within one.
SIEVELET_DEVICE void make_runs(const Team& team, const KeyList& list, SortShared& shared) {
  const Share groups(ceil_div(list.count, 32), team.rank, team.size());
  for (int group = groups.begin; group < groups.end; ++group) {
    const int run = group / 32 * nms_threads;
    if (group == groups.begin || group % 32 == 0) {
      const int at = run + threadIdx.x;
      shared.keys[threadIdx.x] = at < list.count ? list.keys[at] : Key::worst();
      __syncthreads();
    }
    const Key key = shared.keys[group % 32 * 32 + lane_index()];
    const int first = threadIdx.x / 32 * 32;
    int lesser = 0;
    if (run + first < list.count) {
#pragma unroll 8
      for (int other = 0; other < 32; ++other) lesser += shared.keys[first + other] < key;
    }
    move_keys(shared, lesser, key, group * 32 + lane_index() < list.count, list.spare + run);
  }
}

SIEVELET_DEVICE void merge_runs(const Team& team, const KeyList& list, int64_t run_length,
                                SortShared& shared) {
  const Share groups(ceil_div(list.count, 32), team.rank, team.size());
  for (int group = groups.begin; group < groups.end; ++group) {
    const int at = group * 32 + lane_index();
    const Key key = list.keys[min(at, list.count - 1)];
    const int64_t merged = at & -(32 * run_length);
    const int start = min(merged + threadIdx.x / 32 * run_length, int64_t{list.count});
    int low = start;
    int high = min(start + run_length, int64_t{list.count});
    while (low < high) {
      const int middle = (low + high) / 2;
      if (list.keys[middle] < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    move_keys(shared, low - start, key, at < list.count, list.spare + merged);
  }
}

/// Whether each block has at most one group of boxes, and these are few enough to compare with all.
SIEVELET_DEVICE bool sorts_from_scores(const Team& team, const NmsJob& job) {
  return takes_all(job) && !job.soft && job.box_count <= min(4 * nms_threads, team.size() * 32);
}

/// Every block makes all the keys for itself, which spares a small job three barriers.
SIEVELET_DEVICE void sort_from_scores(const Team& team, const NmsJob& job, const NmsImage& image,
                                      SortShared& shared) {
  const auto key_of = [&](int box) {
    Key key{};
    return box < job.box_count && image.collect(box, 0, {}, key) ? key : Key::worst();
  };
  const int own = team.rank * 32 + lane_index();
  const int first = threadIdx.x / 32 * 32;
  const Key key = key_of(own);
  int lesser = 0;
#pragma unroll 1
  for (int run = 0; run + first < job.box_count; run += nms_threads) {
    shared.keys[threadIdx.x] = key_of(run + threadIdx.x);
    __syncwarp();
#pragma unroll 8
    for (int other = 0; other < 32; ++other) lesser += shared.keys[first + other] < key;
    __syncwarp();
  }
  move_keys(shared, lesser, key, own < job.box_count, team.array<Key>(team.plan.keys[0]));
}

SIEVELET_DEVICE const Key* sort(Team& team, KeyList list, SortShared& shared) {
  make_runs(team, list, shared);
  for (int64_t run_length = nms_threads;; run_length *= 32) {
    team.synchronize();
    list = {list.spare, list.keys, list.count};
    if (run_length >= list.count) return list.keys;
    merge_runs(team, list, run_length, shared);
  }
}

}  // namespace sievelet::cuda

// The engine's front: from scores to the keys of the candidates that take part, in no order.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/nms/team.cuh"

namespace sievelet::cuda {

/// Keys, and another array of the same capacity for the next phase to write to.
struct KeyList {
  Key* keys;
  Key* spare;
  int count;
};

/// Whether every box is a candidate, so that none need be counted.
SIEVELET_DEVICE bool takes_all(const NmsJob& job) {
  return job.class_count == 1 && !job.summarizes() && !job.filters_scores && !job.has_background &&
         !job.has(NmsJob::counts) && !job.cuts();
}

SIEVELET_DEVICE void collect_lists(Team& team, const NmsJob& job, const NmsImage& image) {
  const int boxes = image.box_count();
  Summary* summaries = team.array<Summary>(team.plan.summaries);
  const bool shares_summaries = job.summarizes() && job.labels() > 1;
  if (shares_summaries) {
    for (int box = team.thread(); box < boxes; box += team.threads()) {
      summaries[box] = image.summarize(box);
    }
    team.synchronize();
  }
  // Lanes go along whichever axis of the scores is contiguous.
  const int64_t* strides = job.fields[NmsJob::scores].strides;
  const bool along_boxes = job.labels() == 1 || strides[0] < strides[1];
  const uint32_t inner = along_boxes ? boxes : job.labels();
  const int count = boxes * job.labels();
  for (int at = team.thread(); at - lane_index() < count; at += team.threads()) {
    const int box = along_boxes ? at % inner : at / inner;
    const int choice = along_boxes ? at / inner : at % inner;
    Key key{};
    bool takes_part = at < count;
    if (takes_part) {
      const Summary summary = shares_summaries   ? summaries[box]
                              : job.summarizes() ? image.summarize(box)
                                                 : Summary{};
      takes_part = image.collect(box, choice, summary, key);
    }
    const unsigned lanes = __ballot_sync(all_lanes, takes_part);
    if (!takes_part) continue;
    const int list = job.list_of(box, key.label);
    const int place = takes_all(job)
                          ? at
                          : claim_place(team.counters() + Team::lists + list,
                                        job.lists() == 1 ? lanes : __match_any_sync(lanes, list));
    team.array<Key>(team.plan.keys[0])[job.list_start(list) + place] = key;
  }
  team.synchronize();
}

/// Finds the best keys of a list with one block, by radix selection. Each round passes on those
/// that are surely among them, and keeps those that tie in the digits so far.
class Selector {
 public:
  static constexpr int digit_bits = 11;
  static constexpr int bins = 1 << digit_bits;
  using Scan = cub::BlockScan<int, nms_threads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    int32_t histogram[bins];
    Scan::TempStorage scan;
    int32_t digit;
    int32_t better;
    int32_t ties;
    int32_t places[2];
  };

  SIEVELET_DEVICE Selector(Shared& shared, Key* out) : shared_(shared), out_(out) {}

  SIEVELET_DEVICE void select(KeyList list, int wanted) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.places[0] = 0;
    for (int round = 0; list.count > wanted; ++round) {
      find_digit(list, round, wanted);
      const int digit = shared_.digit;
      for_each_key(list, [&](const Key& key, bool real) {
        const int mine = digit_of(key, round);
        append(real && mine < digit, 0, out_, key);
        append(real && mine == digit, 1, list.spare, key);
      });
      wanted -= shared_.better;
      list = {list.spare, list.keys, shared_.ties};
      __syncthreads();
    }
    __syncthreads();
    for_each_key(list, [&](const Key& key, bool real) { append(real, 0, out_, key); });
  }

 private:
  static SIEVELET_DEVICE int digit_of(const Key& key, int round) {
    const __uint128_t bits = __uint128_t{key.order} << 64 | uint64_t{key.index} << 32;
    return static_cast<int>(bits >> (128 - digit_bits * (round + 1))) & (bins - 1);
  }

  /// Whole warps call `body`, with several loads in flight.
  template <class Body>
  static SIEVELET_DEVICE void for_each_key(const KeyList& list, Body body) {
    constexpr int batch = 4;
    for (int at = threadIdx.x; at - lane_index() < list.count; at += batch * nms_threads) {
      Key keys[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        keys[i] = list.keys[min(at + i * nms_threads, list.count - 1)];
#pragma unroll
      for (int i = 0; i < batch; ++i) body(keys[i], at + i * nms_threads < list.count);
    }
  }

  SIEVELET_DEVICE void append(bool wanted, int counter, Key* to, const Key& key) {
    const unsigned lanes = __ballot_sync(all_lanes, wanted);
    if (wanted) to[claim_place(&shared_.places[counter], lanes)] = key;
  }

  /// The digit of the last wanted key, with the numbers of keys before that digit and at it.
  SIEVELET_DEVICE void find_digit(const KeyList& list, int round, int wanted) {
    constexpr int each = bins / nms_threads;
    int32_t* mine = shared_.histogram + each * threadIdx.x;
    for (int i = 0; i < each; ++i) mine[i] = 0;
    if (threadIdx.x == 0) shared_.places[1] = 0;
    __syncthreads();
    for_each_key(list, [&](const Key& key, bool real) {
      if (real) atomicAdd(&shared_.histogram[digit_of(key, round)], 1);
    });
    __syncthreads();
    int before[each];
    for (int i = 0; i < each; ++i) before[i] = mine[i];
    Scan(shared_.scan).ExclusiveSum(before, before);
    for (int i = 0; i < each; ++i) {
      if (before[i] >= wanted || before[i] + mine[i] < wanted) continue;
      shared_.digit = each * threadIdx.x + i;
      shared_.better = before[i];
      shared_.ties = mine[i];
    }
    __syncthreads();
  }

  Shared& shared_;
  Key* out_;
};

SIEVELET_DEVICE KeyList collect(Team& team, const NmsJob& job, const NmsImage& image,
                                Selector::Shared& shared) {
  collect_lists(team, job, image);
  Key* collected = team.array<Key>(team.plan.keys[0]);
  Key* spare = team.array<Key>(team.plan.keys[1]);
  if (takes_all(job)) return {collected, spare, job.box_count};
  const int32_t* counts = team.counters() + Team::lists;
  if (job.lists() == 1 && counts[0] <= job.top_k) return {collected, spare, counts[0]};

  Key* selected = team.array<Key>(team.plan.keys[2]);
  int total = 0;
  for (int list = 0; list < job.lists(); ++list) {
    const int wanted = min(counts[list], job.top_k);
    if (list % team.size() == team.rank && wanted > 0) {
      const int start = job.list_start(list);
      Selector(shared, selected + total)
          .select({collected + start, spare + start, counts[list]}, wanted);
    }
    total += wanted;
  }
  team.synchronize();
  return {selected, spare, total};
}

}  // namespace sievelet::cuda

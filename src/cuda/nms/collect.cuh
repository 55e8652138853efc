// The engine's front: from scores to the keys of the candidates that take part, in no order.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/nms/screen.cuh"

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
         !job.filters_classes && !job.has(NmsJob::class_thresholds) && !job.has(NmsJob::counts) &&
         !job.cuts();
}

/// Whether the candidates of a box read one summary from the workspace.
SIEVELET_DEVICE bool shares_summaries(const NmsJob& job) {
  return job.summarizes() && job.labels() > 1;
}

/// For a whole warp: counts the candidate of each lane that `has` one, and stores it if its list
/// has room. With `bounded`, only keys within their list's bound count.
SIEVELET_DEVICE void offer(const Team& team, const NmsJob& job, const NmsImage& image, bool has,
                           Screen::Place place, bool bounded) {
  Key key{};
  if (has) {
    const Summary summary = shares_summaries(job)
                                ? team.array<Summary>(team.plan.summaries)[place.box]
                            : job.summarizes() ? image.summarize(place.box)
                                               : Summary{};
    has = image.collect(place.box, place.choice, summary, key);
  }
  const int list = has ? job.list_of(place.box, key.label) : 0;
  if (bounded && has) has = !(team.array<Key>(team.plan.bounds)[list] < key);
  const unsigned lanes = __ballot_sync(all_lanes, has);
  if (!has) return;
  const int slot = takes_all(job)
                       ? place.index
                       : claim_place(team.counters() + Team::lists + list,
                                     job.lists() == 1 ? lanes : __match_any_sync(lanes, list));
  if (job.list_room == 0 || slot < job.list_room) {
    team.array<Key>(team.plan.keys[0])[job.list_start(list) + slot] = key;
  }
}

/// A pass after an overflow visits the scores in a scattered order, so that those which fit are a
/// fair sample however the scores are sorted.
SIEVELET_DEVICE void fill_lists(Team& team, const NmsJob& job, const NmsImage& image, bool again) {
  const Screen screen(job, image);
  // An odd factor permutes a power of two of runs of 32, and the golden ratio spreads them evenly.
  const int spare_bits = __clz(max(screen.units(), 64) - 1);
  const int end = again ? 1 << (32 - spare_bits) : screen.units();
  const uint32_t factor = 0x9E3779B9U >> (spare_bits + 5) | 1;
  for (int run = team.thread() - lane_index(); run < end; run += team.threads()) {
    const int unit = (again ? run * factor & (end - 1) : run) + lane_index();
    for (uint32_t left = screen.passing(unit); __any_sync(all_lanes, left != 0); left &= left - 1) {
      offer(team, job, image, left != 0, screen.place_of(unit, __ffs(left) - 1), again);
    }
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

  /// Writes the `wanted` best keys, unless there is nowhere to write to, and overwrites the list.
  /// Returns a key that all of them are within and no other is.
  SIEVELET_DEVICE Key select(KeyList list, int wanted) {
    __uint128_t bound = ~__uint128_t{0};
    __syncthreads();
    if (threadIdx.x == 0) shared_.places[0] = 0;
    for (int round = 0; list.count > wanted; ++round) {
      find_digit(list, round, wanted);
      const int digit = shared_.digit;
      bound ^= __uint128_t(digit ^ (bins - 1)) << shift_of(round);
      for_each_key(list, [&](const Key& key, bool real) {
        const int mine = digit_of(key, round);
        append(real && mine < digit && out_ != nullptr, 0, out_, key);
        append(real && mine == digit, 1, list.spare, key);
      });
      wanted -= shared_.better;
      list = {list.spare, list.keys, shared_.ties};
      __syncthreads();
    }
    __syncthreads();
    for_each_key(list,
                 [&](const Key& key, bool real) { append(real && out_ != nullptr, 0, out_, key); });
    return {static_cast<uint64_t>(bound >> 64), static_cast<uint32_t>(bound >> 32), 0};
  }

 private:
  static SIEVELET_DEVICE int shift_of(int round) { return 128 - digit_bits * (round + 1); }

  static SIEVELET_DEVICE int digit_of(const Key& key, int round) {
    const __uint128_t bits = __uint128_t{key.order} << 64 | uint64_t{key.index} << 32;
    return static_cast<int>(bits >> shift_of(round)) & (bins - 1);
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

/// If a list has overflowed, bounds it by the best `top_k` of the keys that it holds, empties all
/// lists, and returns true. Each pass then takes about `top_k / list_room` of the one before.
SIEVELET_DEVICE bool tighten_bounds(Team& team, const NmsJob& job, Selector::Shared& shared,
                                    bool has_bounds) {
  if (job.list_room == 0 || job.top_k == 0) return false;
  int32_t* counts = team.counters() + Team::lists;
  bool overflows = false;
  for (int list = threadIdx.x; list < job.lists(); list += nms_threads) {
    overflows |= counts[list] > job.list_room;
  }
  if (__syncthreads_or(overflows) == 0) return false;
  team.synchronize();  // every block has read the counts
  for (int list = team.rank; list < job.lists(); list += team.size()) {
    Key* bound = team.array<Key>(team.plan.bounds) + list;
    if (counts[list] > job.list_room) {
      const KeyList held{team.array<Key>(team.plan.keys[0]) + job.list_start(list),
                         team.array<Key>(team.plan.keys[1]) + job.list_start(list), job.list_room};
      const Key found = Selector(shared, nullptr).select(held, job.top_k);
      if (threadIdx.x == 0 && (!has_bounds || found < *bound)) *bound = found;
    } else if (threadIdx.x == 0 && !has_bounds) {
      *bound = Key::worst();
    }
    __syncthreads();
    if (threadIdx.x == 0) counts[list] = 0;
  }
  team.synchronize();
  return true;
}

SIEVELET_DEVICE KeyList collect(Team& team, const NmsJob& job, const NmsImage& image,
                                Selector::Shared& shared) {
  if (shares_summaries(job)) {
    for (int box = team.thread(), boxes = image.box_count(); box < boxes; box += team.threads()) {
      team.array<Summary>(team.plan.summaries)[box] = image.summarize(box);
    }
    team.synchronize();
  }
  for (bool again = false;; again = true) {
    fill_lists(team, job, image, again);
    if (!tighten_bounds(team, job, shared, again)) break;
  }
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

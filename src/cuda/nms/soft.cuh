// Soft-NMS. Each choice changes the scores that decide the next, so one block makes them in turn.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/nms/collect.cuh"

namespace sievelet::cuda {

struct SoftShared {
  using Reduce = cub::BlockReduce<Key, nms_threads>;
  Reduce::TempStorage reduce;
  Key best;
};

/// Writes the chosen boxes and their number, and returns that.
template <class Real>
SIEVELET_DEVICE int suppress_softly(Team& team, const NmsJob& job, const NmsImage& image,
                                    const KeyList& list, SoftShared& shared) {
  // A candidate that is out has label -1. In a contest, a key's label is its place in the list.
  auto* candidates = team.array<Candidate<Real>>(team.plan.kept_candidates);
  float* scores = team.array<float>(team.plan.kept_tags);
  int32_t& chosen = team.counters()[Team::kept_after_wave];
  if (team.rank == 0) {
    for (int at = threadIdx.x; at < list.count; at += nms_threads) {
      image.decode(list.keys[at], candidates[at]);
      scores[at] = image.score_of(list.keys[at]);
    }
    int slot = 0;
    for (int last = -1; slot < job.max_out; ++slot) {
      Key best{~0ULL, ~0U, -1};
      for (int at = threadIdx.x; at < list.count; at += nms_threads) {
        Key& key = list.keys[at];
        if (key.label < 0) continue;
        if (last >= 0) scores[at] = image.decayed(scores[at], candidates[last], candidates[at]);
        const Key contender{falling_order<uint32_t>(scores[at]), key.index, at};
        if (!image.passes(scores[at])) key.label = -1;
        if (key.label >= 0 && contender < best) best = contender;
      }
      best = SoftShared::Reduce(shared.reduce).Reduce(best, [](const Key& a, const Key& b) {
        return b < a ? b : a;
      });
      if (threadIdx.x == 0) shared.best = best;
      __syncthreads();
      last = shared.best.label;
      if (last < 0) break;
      if (last % nms_threads == threadIdx.x) {
        image.write_kept(slot, list.keys[last], candidates[last].box, scores[last]);
        list.keys[last].label = -1;
      }
    }
    if (threadIdx.x == 0) image.write_count(chosen = slot);
  }
  team.synchronize();
  return chosen;
}

}  // namespace sievelet::cuda

// Greedy suppression, settled in parallel.
//
// Sorted candidates come in waves, 32 to each block of the team. A block tests its group against
// the boxes that earlier waves kept, and against the earlier groups of its own wave. A candidate is
// removed once one that overlaps it is kept, and kept once all such are removed. Each block writes
// its decisions at once, so a box waits only for undecided, higher-scoring boxes that overlap it.
#pragma once

#include "cuda/nms/kept_grid.cuh"
#include "cuda/nms/slabs.cuh"

namespace sievelet::cuda {

/// Candidates with what the pair test reads first: a core, and a tag that stands for the group.
template <class Real>
struct CandidateArrays {
  Core* cores;
  int32_t* tags;
  Candidate<Real>* candidates;

  SIEVELET_DEVICE void put(int at, const Core& core, const Candidate<Real>& candidate) const {
    cores[at] = core;
    tags[at] = static_cast<int32_t>(candidate.group);
    candidates[at] = candidate;
  }
};

template <class Real>
class Suppressor {
 public:
  /// Bit i is member i of a block's group.
  using Members = uint32_t;

  static constexpr int tag_buckets = 256;

  struct Shared {
    Core cores[nms_group];
    Candidate<Real> candidates[nms_group];
    Members by_tag[tag_buckets];  ///< so that other classes cost no pair test
    Key keys[nms_group];
    Members earlier[nms_group];  ///< for each member, the better ones that overlap it
    Members hits[32];            ///< from each warp
    Members blocked[32];
    Members kept;
    Members removed;
    SlabMasks::Shared slabs;
  };

  SIEVELET_DEVICE Suppressor(Team& team, const NmsJob& job, const NmsImage& image, Shared& shared)
      : team_(team), job_(job), image_(image), shared_(shared) {}

  /// Writes the survivors and their number, and returns that.
  SIEVELET_DEVICE int run(const Key* keys, int count) {
    const int wave_size = team_.size() * nms_group;
    int first = team_.rank * nms_group;
    if (min(count, job_.max_out) == 0 && team_.thread() == 0) image_.write_count(0);
    load_group(keys, first, count);
    team_.synchronize();
    for (int start = 0; start < count && kept_ < job_.max_out; start += wave_size) {
      int32_t& kept_after = team_.counters()[Team::kept_after_wave + parity_];
      if constexpr (!is_rotated) renew_grid();
      if (first < count) {
        remove_by_kept(is_greedy() ? kept_ : start);
        is_greedy() ? settle() : settle_all_pairs(first, count);
        const int total = write_group();
        const bool last = team_.rank == team_.size() - 1 || first + nms_group >= count;
        if (last && threadIdx.x == 0) {
          kept_after = total;
          const bool ends = start + wave_size >= count || total >= job_.max_out;
          if (ends) image_.write_count(min(total, job_.max_out));  // a host may be waiting for it
        }
      }
      parity_ ^= 1;
      first += wave_size;
      if (start + wave_size < count) load_group(keys, first, count);
      team_.synchronize();
      kept_ = min(kept_after, job_.max_out);
    }
    return kept_;
  }

 private:
  static constexpr bool is_rotated = std::is_same_v<Real, Rotated>;

  [[nodiscard]] SIEVELET_DEVICE bool is_greedy() const { return !is_rotated || job_.greedy; }

  static constexpr int masks_per_thread = max_team_size * nms_group / nms_threads;

  [[nodiscard]] SIEVELET_DEVICE CandidateArrays<Real> kept_list() const {
    const NmsPlan& plan = team_.plan;
    return {team_.array<Core>(plan.kept_cores), team_.array<int32_t>(plan.kept_tags),
            team_.array<Candidate<Real>>(plan.kept_candidates)};
  }

  [[nodiscard]] SIEVELET_DEVICE CandidateArrays<Real> wave() const {
    const NmsPlan& plan = team_.plan;
    const int start = parity_ * team_.size() * nms_group;
    return {team_.array<Core>(plan.wave_cores) + start,
            team_.array<int32_t>(plan.wave_tags) + start,
            team_.array<Candidate<Real>>(plan.wave_candidates) + start};
  }

  /// A group's kept members in the low half, its removed ones in the high half.
  [[nodiscard]] SIEVELET_DEVICE DeviceAtomic<uint64_t> state(int group) const {
    return DeviceAtomic<uint64_t>(
        team_.array<uint64_t>(team_.plan.wave_states)[parity_ * team_.size() + group]);
  }

  SIEVELET_DEVICE void publish(Members kept, Members removed) const {
    shared_.kept = kept;
    shared_.removed = removed;
    state(team_.rank).store(uint64_t{removed} << 32 | kept, ::cuda::memory_order_relaxed);
  }

  SIEVELET_DEVICE void load_group(const Key* keys, int first, int count) const {
    if (threadIdx.x >= nms_group) return;
    const int member = threadIdx.x;
    Candidate<Real> candidate{};
    bool real = first + member < count;
    if (real) {
      shared_.keys[member] = keys[first + member];
      real = image_.decode(shared_.keys[member], candidate);
    }
    const Core core = real ? image_.core(candidate.box) : Core::nowhere();
    shared_.cores[member] = core;
    shared_.candidates[member] = candidate;
    wave().put(team_.rank * nms_group + member, core, candidate);
    for (int bucket = member; bucket < tag_buckets; bucket += nms_group) shared_.by_tag[bucket] = 0;
    __syncwarp();
    atomicOr(&shared_.by_tag[candidate.group & (tag_buckets - 1)], 1U << member);
    const Members absent = __ballot_sync(all_lanes, !real);
    if (member == 0) publish(0, absent);
  }

  /// Those of `among` that candidate `at` of `others`, with this core, would suppress.
  [[nodiscard]] SIEVELET_DEVICE Members overlaps(const CandidateArrays<Real>& others, int at,
                                                 const Core& core, Members among) const {
    asm volatile("" ::: "memory");  // the group's cores are read anew: they fit in no registers
    if (job_.by_class || job_.by_level)
      among &= shared_.by_tag[others.tags[at] & (tag_buckets - 1)];
    Members near = 0;
    if (__all_sync(__activemask(), __popc(among) <= 6)) {
      for (Members left = among; left != 0; left &= left - 1) {
        if (Core(shared_.cores[__ffs(left) - 1]).touches(core)) near |= left & -left;
      }
    } else {
#pragma unroll
      for (int i = 0; i < nms_group; ++i) {
        if (Core(shared_.cores[i]).touches(core)) near |= 1U << i;
      }
    }
    near &= among;
    if (near == 0) return 0;
    const Candidate<Real> other = others.candidates[at];
    Members hit = 0;
    for (; near != 0; near &= near - 1) {
      const int i = __ffs(near) - 1;
      if (image_.suppresses(other, shared_.candidates[i])) hit |= 1U << i;
    }
    return hit;
  }

  /// The union over the block's threads, for warp 0 to read after a barrier.
  static SIEVELET_DEVICE void share(Members (&by_warp)[32], Members mine) {
    mine = __reduce_or_sync(all_lanes, mine);
    if (lane_index() == 0) by_warp[threadIdx.x / 32] = mine;
  }
  static SIEVELET_DEVICE Members union_of(const Members (&by_warp)[32]) {
    return __reduce_or_sync(all_lanes, by_warp[lane_index()]);
  }

  /// For the whole team: bins the kept boxes again, once the new ones are enough to pay for that.
  SIEVELET_DEVICE void renew_grid() {
    if (kept_ < least_binned_boxes || !KeptGrid<Real>::suits(job_, team_.plan)) return;
    const int64_t fresh = kept_ - binned_;
    if (fresh < 2 * nms_threads || fresh * fresh < int64_t{16} * kept_) return;
    binned_ = kept_;
    KeptGrid<Real>(team_, job_, binned_).build(team_, kept_list().cores, kept_list().candidates);
  }

  /// Tests each member against the binned boxes, with a warp for each. Returns how many kept boxes
  /// that has dealt with: none if a member or a kept box has no place in the grid.
  SIEVELET_DEVICE int remove_by_grid(Members& hit) const {
    if (binned_ == 0) return 0;
    const int member = threadIdx.x / 32;
    const Core core = shared_.cores[member];
    const Candidate<Real>& candidate = shared_.candidates[member];
    const bool is_somewhere = !isnan(core.left);
    const bool fails = is_somewhere && !KeptGrid<Real>::can_place(core, candidate.box);
    if (__syncthreads_or(fails || team_.counters()[Team::unbinned] != 0) != 0) return 0;
    if (is_somewhere && KeptGrid<Real>(team_, job_, binned_).suppresses(image_, candidate)) {
      hit |= 1U << member;
    }
    return binned_;
  }

  /// Removes the members that one of the first `count` boxes of the kept list suppresses.
  SIEVELET_DEVICE void remove_by_kept(int count) const {
    if (count == 0) return;
    Members hit = shared_.removed;
    int first = 0;
    if constexpr (!is_rotated) first = remove_by_grid(hit);
    const CandidateArrays<Real> kept = kept_list();
    if (count - first <= 2 * nms_threads) {  // too few to pay for the masks
#pragma unroll 1
      for (int at = first + threadIdx.x; at < count; at += nms_threads) {
        hit |= overlaps(kept, at, Core(kept.cores[at]), ~hit);
      }
    } else {
      Core next = kept.cores[first + threadIdx.x];
      const SlabMasks slabs(shared_.cores, shared_.slabs);
#pragma unroll 1
      for (int at = first + threadIdx.x; at < count; at += nms_threads) {
        const Core core = next;
        next = kept.cores[min(at + nms_threads, count - 1)];
        const Members near = slabs.near(core) & ~hit;
        if (near != 0) hit |= overlaps(kept, at, core, near);
      }
    }
    share(shared_.hits, hit);
    __syncthreads();
    if (threadIdx.x < 32) {
      hit = union_of(shared_.hits);
      if (threadIdx.x == 0) publish(0, hit);
    }
    __syncthreads();
  }

  /// Decides every member of the group. Each thread watches a few earlier candidates of the wave.
  SIEVELET_DEVICE void settle() const {
    const Members open = ~shared_.removed;
    if (open == 0) return;
    const int own = team_.rank * nms_group;
    Members masks[masks_per_thread] = {};
#pragma unroll 1
    for (int at = threadIdx.x; at < own + nms_group; at += nms_threads) {
      const Members among = at < own ? open : open & ((1U << (at - own)) - 1);
      const Members mask = overlaps(wave(), at, Core(wave().cores[at]), among);
      if (at >= own) shared_.earlier[at - own] = mask;
#pragma unroll
      for (int i = 0; i < masks_per_thread; ++i) {
        masks[i] = at < own && at / nms_threads == i ? mask : masks[i];
      }
    }
    do {
      uint64_t states[masks_per_thread] = {};
#pragma unroll
      for (int i = 0; i < masks_per_thread; ++i) {
        if (masks[i] == 0) continue;
        states[i] = state((i * nms_threads + threadIdx.x) / 32).load(::cuda::memory_order_relaxed);
      }
      Members hit = 0;
      Members blocked = 0;
#pragma unroll
      for (int i = 0; i < masks_per_thread; ++i) {
        const uint64_t mine = states[i] >> lane_index() & 0x100000001;
        if (mine == 1) hit |= masks[i];
        if (mine != 0) masks[i] = 0;
        blocked |= masks[i];
      }
      share(shared_.hits, hit);
      share(shared_.blocked, blocked);
      __syncthreads();
      if (threadIdx.x < 32) decide(union_of(shared_.hits), union_of(shared_.blocked));
      __syncthreads();
    } while ((shared_.kept | shared_.removed) != all_lanes);
  }

  /// As `settle`, where a box suppresses others whether or not it is kept. Nothing then waits, and
  /// every member joins the kept list, at its rank.
  SIEVELET_DEVICE void settle_all_pairs(int first, int count) const {
    const int own = team_.rank * nms_group;
    Members hit = shared_.removed;
#pragma unroll 1
    for (int at = threadIdx.x; at < own + nms_group; at += nms_threads) {
      const Members later = at < own ? all_lanes : ~1U << (at - own);
      hit |= overlaps(wave(), at, Core(wave().cores[at]), later & ~hit);
    }
    share(shared_.hits, hit);
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const int member = threadIdx.x;
    hit = union_of(shared_.hits);
    if (member == 0) publish(~hit, hit);
    if (first + member < count) {
      kept_list().put(first + member, shared_.cores[member], shared_.candidates[member]);
    }
  }

  /// Draws every conclusion within the group, a lane for each member.
  SIEVELET_DEVICE void decide(Members hit, Members blocked) const {
    const Members earlier = shared_.earlier[lane_index()];
    Members kept = shared_.kept;
    Members removed = shared_.removed | hit;
    __syncwarp();
    for (;;) {
      const Members free = __ballot_sync(all_lanes, (earlier & ~removed) == 0);
      const Members newly_kept = free & ~blocked & ~removed & ~kept;
      if (newly_kept == 0) break;
      kept |= newly_kept;
      removed |= __ballot_sync(all_lanes, (earlier & kept) != 0);
    }
    if (lane_index() == 0) publish(kept, removed);
  }

  /// Appends the group's survivors. Returns, to warp 0, the number kept up to and with them.
  SIEVELET_DEVICE int write_group() const {
    __syncthreads();
    if (threadIdx.x >= 32) return 0;
    int before = 0;
    for (int group = lane_index(); group < team_.rank; group += 32) {
      uint64_t decided = 0;
      while (__popcll(decided) < nms_group)
        decided = state(group).load(::cuda::memory_order_relaxed);
      before += __popc(static_cast<Members>(decided));
    }
    before = kept_ + __reduce_add_sync(all_lanes, before);
    const int member = lane_index();
    const Members kept = shared_.kept;
    const int slot = before + __popc(kept & ((1U << member) - 1));
    if ((kept >> member & 1) != 0 && slot < job_.max_out) {
      const Key key = shared_.keys[member];
      if (is_greedy()) kept_list().put(slot, shared_.cores[member], shared_.candidates[member]);
      image_.write_kept(slot, key, shared_.candidates[member].box, image_.score_of(key));
    }
    __syncwarp();
    return before + __popc(kept);
  }

  Team& team_;
  const NmsJob& job_;
  const NmsImage& image_;
  Shared& shared_;
  int kept_ = 0;
  int binned_ = 0;  ///< the first so many kept boxes are in the grid
  int parity_ = 0;
};

}  // namespace sievelet::cuda

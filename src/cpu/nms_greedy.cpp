// Greedy suppression on the CPU. Sorted candidates are settled in waves, and meet only the kept
// boxes of their bucket of groups, so threads can take a bucket each. Where that would be very many
// meetings, the rest of the candidates go into a tree, and each kept box looks for its own.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nms_greedy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/nms_buckets-inl.h"
#include "cpu/nms_tree-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
class Engine {
 public:
  Engine(const NmsTask& task, std::span<Key> keys)
      : task_(task), job_(task.job), keys_(keys), wave_(task) {}

  int32_t run() {
    // Sorting goes only as far as `max_out` makes it, in stretches that grow fourfold.
    for (size_t stretch = 4 * size_t(job_.max_out); settled_ < keys_.size() && !is_done();
         stretch *= 4) {
      const std::span<Key> rest = keys_.subspan(settled_);
      const std::span<Key> best = rest.first(std::min(stretch, rest.size()));
      std::nth_element(rest.begin(), rest.begin() + std::ssize(best), rest.end());
      sort_keys(best, array_at<Key>(task_.scratch, task_.layout.spare_keys));
      settle(best);
    }
    return kept_;
  }

 private:
  static constexpr bool is_rotated = std::is_same_v<Real, Rotated>;

  [[nodiscard]] bool is_done() const { return kept_ == job_.max_out; }

  void settle(std::span<const Key> keys) {
    while (!keys.empty() && !is_done()) {
      uses_tree_ = uses_tree_ || tree_pays(keys.size());
      const auto next = keys.first(std::min(keys.size(), uses_tree_ ? tree_size() : wave_size()));
      if constexpr (is_rotated) {
        settle_wave(next);
      } else {
        uses_tree_ ? settle_in_tree(next) : settle_wave(next);
      }
      settled_ += next.size();
      keys = keys.subspan(next.size());
    }
  }

  // Neither a wave nor a tree should go far past the last box that is wanted.

  [[nodiscard]] size_t wave_size() const {
    return std::clamp(2 * (job_.max_out - kept_), nms_wave / 8, nms_wave);
  }

  /// Each at least doubles what is settled, since every kept box has to go through it.
  [[nodiscard]] size_t tree_size() const {
    return std::max(settled_, 2 * settled_ * (job_.max_out - kept_) / kept_);
  }

  /// Whether a tree would for `left` more candidates, if boxes go on being kept as they have been.
  [[nodiscard]] bool tree_pays(size_t left) const {
    if (is_rotated || !task_.layout.has_tree || kept_ == 0) return false;
    double meetings = 0;  // of a candidate, which is as likely to join a bucket as a kept box was
    for (const Bucket<Real>& bucket : std::span(buckets_, task_.layout.buckets)) {
      meetings += 1.0 * bucket.count() * bucket.count() / kept_;
    }
    const double more = std::min<double>(1.0 * left * kept_ / settled_, job_.max_out - kept_);
    // Threads share a wave's meetings, but not a tree.
    const int threads = std::min(task_.threads, nms_wave / Bucket<Real>::share);
    return meetings * (1 + more / kept_ / 2) > least_meetings_for_tree * threads;
  }

  void settle_wave(std::span<const Key> keys) {
    const auto count = static_cast<int>(keys.size());
    const int buckets = task_.layout.buckets;
    wave_.read(keys);
    deal(count);
    // Only long searches are worth carrying the wave to another core.
    double meetings = 0;
    for (int i = 0; i < buckets; ++i)
      meetings += 1.0 * (starts_[i + 1] - starts_[i]) * buckets_[i].count();
    const int threads = std::min(task_.threads, threads_for(meetings / 128));
    parallel_for(buckets, threads, [&](int64_t number) {
      const Places places(places_ + starts_[number], places_ + starts_[number + 1]);
      const int sharing = buckets == 1 ? threads : 1;
      if (is_rotated && !job_.greedy)
        return buckets_[number].settle_all_pairs(wave_, places, sharing);
      buckets_[number].settle(wave_, places, sharing);
    });
    for (int at = 0; at < count && !is_done(); ++at) {
      if (wave_.stands[at]) keep(keys[at], wave_.candidates[at]);
    }
  }

  void settle_in_tree(std::span<const Key> keys) {
    CandidateTree<Real> tree(task_, keys);
    for (const Key& key : keys_.first(kept_)) {
      check_interruption();
      Candidate<Real> earlier;
      wave_.image.decode(key, earlier);
      tree.strike(earlier);
    }
    for (size_t rank = 0; rank < keys.size() && !is_done(); ++rank) {
      if (const Candidate<Real>* candidate = tree.take(rank)) {
        check_interruption();
        tree.strike(*candidate);
        keep(keys[rank], *candidate);
      }
    }
  }

  HWY_INLINE void keep(const Key key, const Candidate<Real>& candidate) {
    wave_.image.write_kept(kept_, key, candidate.box, wave_.image.score_of(key));
    keys_[kept_++] = key;
  }

  /// Lists the candidates bucket by bucket. One whose core is nowhere meets no other, and is in
  /// none.
  void deal(int count) {
    const int buckets = task_.layout.buckets;
    const auto is_somewhere = [&](int at) {
      return wave_.stands[at] && !std::isnan(wave_.cores[at].left);
    };
    if (buckets == 1) {
      int end = 0;
      for (int at = 0; at < count; ++at) {
        places_[end] = static_cast<int16_t>(at);
        end += is_somewhere(at);
      }
      starts_[0] = 0, starts_[1] = end;
      return;
    }
    const auto bucket_of = [&](int at) {
      const uint64_t spread = spread_group(wave_.candidates[at].group);
      return is_somewhere(at) ? spread * buckets >> 32 : buckets;
    };
    std::fill_n(starts_, buckets + 1, 0);
    for (int at = 0; at < count; ++at) ++starts_[bucket_of(at)];
    std::partial_sum(starts_, starts_ + buckets + 1, starts_);
    for (int at = count - 1; at >= 0; --at)
      places_[--starts_[bucket_of(at)]] = static_cast<int16_t>(at);
  }

  Bucket<Real> buckets_[most_nms_buckets];
  const NmsTask& task_;
  const NmsJob& job_;
  const std::span<Key> keys_;  ///< the kept ones move to the front, over others that are settled
  Wave<Real> wave_;
  int16_t places_[nms_wave];
  int starts_[most_nms_buckets + 1];  ///< of each bucket's places
  size_t settled_ = 0;
  int32_t kept_ = 0;
  bool uses_tree_ = false;  ///< for good, since it overwrites the buckets' blocks
};

int32_t suppress_keys(const NmsTask& task, std::span<Key> keys) {
  if (task.job.is_rotated) return Engine<Rotated>(task, keys).run();
  return task.job.is_double() ? Engine<double>(task, keys).run() : Engine<float>(task, keys).run();
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(suppress_keys);

int32_t suppress_greedily(const NmsTask& task, std::span<Key> keys) {
  return HWY_DYNAMIC_DISPATCH(suppress_keys)(task, keys);
}

}  // namespace sievelet::cpu
#endif

// Greedy suppression on the CPU. Sorted candidates are settled in waves, and meet only the kept
// boxes of their bucket of groups, so threads can take a bucket each.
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

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
class Engine {
 public:
  explicit Engine(const NmsTask& task) : task_(task), job_(task.job), wave_(task) {}

  int32_t run(std::span<Key> keys) {
    // Sorting goes only as far as `max_out` makes it, in stretches that grow fourfold.
    for (size_t stretch = 4 * size_t(job_.max_out); !keys.empty() && !is_done(); stretch *= 4) {
      std::span<Key> best = keys.first(std::min(stretch, keys.size()));
      std::nth_element(keys.begin(), keys.begin() + std::ssize(best), keys.end());
      sort_keys(best, array_at<Key>(task_.scratch, task_.layout.spare_keys));
      keys = keys.subspan(best.size());
      while (!best.empty() && !is_done()) {
        // A wave should not go far past the last box that is wanted.
        const size_t wanted = std::clamp(2 * (job_.max_out - kept_), nms_wave / 8, nms_wave);
        const std::span<Key> next = best.first(std::min(wanted, best.size()));
        settle(next);
        best = best.subspan(next.size());
      }
    }
    return kept_;
  }

 private:
  [[nodiscard]] bool is_done() const { return kept_ == job_.max_out; }

  void settle(std::span<const Key> keys) {
    const auto count = static_cast<int>(keys.size());
    const int buckets = task_.layout.buckets;
    wave_.read(keys, job_.iou_threshold);
    deal(count);
    // Only long searches are worth carrying the wave to another core.
    double meetings = 0;
    for (int i = 0; i < buckets; ++i)
      meetings += 1.0 * (starts_[i + 1] - starts_[i]) * buckets_[i].count();
    const int threads = std::min(task_.threads, threads_for(meetings / 128));
    parallel_for(buckets, threads, [&](int64_t number) {
      buckets_[number].settle(wave_, {places_ + starts_[number], places_ + starts_[number + 1]},
                              buckets == 1 ? threads : 1);
    });
    for (int at = 0; at < count && !is_done(); ++at) {
      if (!wave_.stands[at]) continue;
      wave_.image.write_kept(kept_++, keys[at], wave_.candidates[at].box,
                             wave_.image.score_of(keys[at]));
    }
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
      // Multiplying by the golden ratio spreads any run of evenly spaced groups.
      const uint64_t spread =
          static_cast<uint64_t>(wave_.candidates[at].group) * 0x9E3779B97F4A7C15 >> 32;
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
  Wave<Real> wave_;
  int16_t places_[nms_wave];
  int starts_[most_nms_buckets + 1];  ///< of each bucket's places
  int32_t kept_ = 0;
};

int32_t suppress_keys(const NmsTask& task, std::span<Key> keys) {
  return task.job.is_double() ? Engine<double>(task).run(keys) : Engine<float>(task).run(keys);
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

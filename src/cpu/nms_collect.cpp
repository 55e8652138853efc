// Collecting an image's candidates on the CPU. Most of a detector's scores are far below the
// threshold, so vectors screen the raw scores, and only the rest are activated one by one.
#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"
#include "plan/softmax.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nms_collect.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Boxes, or classes of one box, that are read at once.
constexpr int run = 256;

/// Each of these lanes has its own maximum or sum, so the order is the same on every target.
constexpr int width = 16;

/// An image's lists. One that is full keeps its best `top_k`, and from then on takes only keys that
/// beat the last of those.
class Lists {
 public:
  explicit Lists(const NmsTask& task)
      : job_(task.job),
        counts_(array_at<int32_t>(task.scratch, task.layout.counts)),
        bounds_(array_at<Key>(task.scratch, task.layout.bounds)),
        keys_(array_at<Key>(task.scratch, task.layout.keys)) {
    std::fill_n(counts_, job_.lists(), 0);
    std::fill_n(bounds_, job_.lists(), Key::worst());
  }

  HWY_INLINE void add(int list, const Key& key) {
    if (job_.list_room > 0 && bounds_[list] < key) return;
    Key* first = keys_ + job_.list_start(list);
    first[counts_[list]++] = key;
    if (HWY_LIKELY(counts_[list] != job_.list_room)) return;
    std::nth_element(first, first + job_.top_k, first + job_.list_room);
    bounds_[list] = first[job_.top_k];
    counts_[list] = job_.top_k;
  }

  /// Cuts each list to `top_k`, and closes the gaps between them.
  std::span<Key> join() {
    Key* end = keys_;
    for (int list = 0; list < job_.lists(); ++list) {
      Key* first = keys_ + job_.list_start(list);
      Key* cut = first + std::min(counts_[list], job_.top_k);
      std::nth_element(first, cut, first + counts_[list]);
      end = first == end ? cut : std::copy(first, cut, end);
    }
    return {keys_, end};
  }

  std::mutex mutex;

 private:
  const NmsJob& job_;
  int32_t* counts_;
  Key* bounds_;
  Key* keys_;
};

/// A score up to this takes part in no class.
double least_threshold(const NmsTask& task) {
  const NmsJob& job = task.job;
  const double common = job.filters_scores ? job.score_threshold : -infinity;
  if (!job.has(NmsJob::class_thresholds)) return common;
  float least = infinity;
  for (int32_t label = 0; label < job.class_count; ++label) {
    least = std::min(least, task.image().threshold_of(label));
  }
  return std::max<double>(common, least);
}

class Collector {
 public:
  Collector(const NmsTask& task, Lists& lists, bool shares_lists, double threshold)
      : job_(task.job),
        image_(task.image()),
        starts_(task.starts),
        scores_(job_.fields[NmsJob::scores]),
        lists_(lists),
        shares_lists_(shares_lists),
        threshold_(threshold),
        floor_(floor_for(threshold)) {}

  void collect(int32_t first, int count) {
    if (job_.class_count == 1 && job_.activation != ScoreActivation::softmax) {
      for (int32_t box = first; box < first + count; ++box) add(box, 0, {});
      return flush();
    }
    float largest[run];
    find_largest(first, count, largest);
    for (int i = 0; i < count; ++i) collect_box(first + i, largest[i]);
    flush();
  }

 private:
  /// Fills up the last `width` with -inf, which changes neither a maximum nor a softmax.
  void read(int32_t box, int32_t label, int axis, int count, float* to) const {
    const int64_t offset =
        starts_[NmsJob::scores] + box * scores_.strides[0] + label * scores_.strides[1];
    std::fill_n(to + round_up(count, width) - width, width, -infinity);
    read_floats(scores_.data, scores_.dtype, offset, scores_.strides[axis], count, to);
  }

  /// Calls `visit` with the first of each `width` of a box's classes, and their raw scores.
  template <class Visit>
  HWY_INLINE void for_each_part(int32_t box, const Visit& visit) const {
    float raw[run];
    for (int32_t label = 0; label < job_.class_count; label += run) {
      const int count = std::min(run, job_.class_count - label);
      read(box, label, 1, count, raw);
      for (int at = 0; at < count; at += width) visit(label + at, raw + at);
    }
  }

  /// Each box's largest raw score that is not NaN, read along whichever axis lies closer.
  void find_largest(int32_t first, int count, float* largest) const {
    const auto raise = [](float& most, float raw) HWY_ATTR { most = raw > most ? raw : most; };
    std::fill_n(largest, count, -infinity);
    if (job_.class_count < width || std::abs(scores_.strides[0]) < std::abs(scores_.strides[1])) {
      float raw[run];
      for (int32_t label = 0; label < job_.class_count; ++label) {
        read(first, label, 0, count, raw);
        for (int i = 0; i < count; ++i) raise(largest[i], raw[i]);
      }
      return;
    }
    const hn::CappedTag<float, width> floats;
    for (int box = 0; box < count; ++box) {
      auto most = hn::Set(floats, -infinity);
      for_each_part(first + box, [&](int32_t, const float* raw) HWY_ATTR {
        for (size_t i = 0; i < width; i += hn::Lanes(floats)) {
          const auto next = hn::LoadU(floats, raw + i);
          most = hn::IfThenElse(hn::Gt(next, most), next, most);
        }
      });
      largest[box] = hn::GetLane(hn::MaxOfLanes(floats, most));
    }
  }

  [[nodiscard]] float softmax_total(int32_t box, float largest) const {
    float totals[width] = {};
    for_each_part(box, [&](int32_t, const float* raw) HWY_ATTR {
#pragma omp simd
      for (int i = 0; i < width; ++i) totals[i] += softmax_term(raw[i], largest);
    });
    float total = 0;
    for (const float part : totals) total += part;
    return total;
  }

  /// A raw score below this cannot be activated to more than `score`, with room for rounding. In a
  /// softmax it is counted from the logarithm of the box's sum of exponentials.
  [[nodiscard]] double floor_for(double score) const {
    if (!(threshold_ > 1e-30 && score > 1e-30)) return -infinity;
    score *= 0.999;
    if (job_.activation == ScoreActivation::none) return score;
    if (job_.activation == ScoreActivation::softmax) return std::log(score);
    return score < 1 ? std::log(score / (1 - score)) : infinity;
  }

  [[nodiscard]] double floor_of(int32_t box) const {
    if (!job_.has(NmsJob::objectness)) return floor_;
    const Field& field = job_.fields[NmsJob::objectness];
    const float raw =
        load_as(field.data, field.dtype, starts_[NmsJob::objectness] + box * field.strides[0]);
    const bool is_logit = job_.activation != ScoreActivation::none;
    return floor_for(threshold_ * (is_logit ? 1 + std::exp(-raw) : 1.0 / raw));
  }

  void collect_box(int32_t box, float largest) {
    const bool is_softmax = job_.activation == ScoreActivation::softmax;
    Summary summary{.largest = largest, .total = is_softmax ? softmax_total(box, largest) : 1};
    const double base = is_softmax ? double{largest} + std::log(summary.total) : 0;
    const auto floor = static_cast<float>(floor_of(box) + base);
    if (largest < floor) return;
    if (!job_.multi_label) {
      summary.best = image_.summarize(box).best;
      return add(box, 0, summary);
    }
    for_each_part(box, [&](int32_t first, const float* raw) HWY_ATTR {
      for (int i = 0; i < std::min(width, job_.class_count - first); ++i) {
        if (!(raw[i] < floor)) add(box, first + i, summary);
      }
    });
  }

  HWY_INLINE void add(int32_t box, int32_t choice, const Summary& summary) {
    Key key{};
    if (!image_.collect(box, choice, summary, key)) return;
    const int list = job_.list_of(box, key.label);
    if (!shares_lists_) return lists_.add(list, key);
    pending_[pending_count_] = key;
    pending_lists_[pending_count_++] = list;
    if (pending_count_ == run) flush();
  }

  /// Threads take the lock for many keys at a time.
  void flush() {
    if (pending_count_ == 0) return;
    const std::scoped_lock lock(lists_.mutex);
    for (int i = 0; i < pending_count_; ++i) lists_.add(pending_lists_[i], pending_[i]);
    pending_count_ = 0;
  }

  const NmsJob& job_;
  const NmsImage image_;
  const int64_t* starts_;
  const Field& scores_;
  Lists& lists_;
  const bool shares_lists_;
  const double threshold_;
  const double floor_;
  int pending_count_ = 0;
  int pending_lists_[run];
  Key pending_[run];
};

std::span<Key> fill_lists(const NmsTask& task) {
  const int32_t boxes = task.image().box_count();
  const double threshold = least_threshold(task);
  // Threads that did little but append would only wait for each other.
  const bool mostly_reads =
      task.job.class_count >= width && (threshold > -infinity || !task.job.multi_label);
  const int threads =
      mostly_reads ? std::min(task.threads, threads_for(0.25 * boxes * task.job.class_count)) : 1;
  Lists lists(task);
  parallel_for(ceil_div(boxes, run), threads, [&](int64_t index) {
    const auto first = static_cast<int32_t>(index * run);
    Collector(task, lists, threads > 1, threshold).collect(first, std::min(run, boxes - first));
  });
  return lists.join();
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(fill_lists);

std::span<Key> collect_keys(const NmsTask& task) { return HWY_DYNAMIC_DISPATCH(fill_lists)(task); }

}  // namespace sievelet::cpu
#endif

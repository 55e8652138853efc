// Greedy suppression on the CPU. Sorted candidates are settled in waves, and each meets only the
// kept boxes of its bucket of groups, through three sieves: an index of slabs rules out 256 boxes
// at a time, then cores are compared a vector at a time, and the exact test runs where they touch.
#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/workspace.hpp"
#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nms_greedy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Edges = std::array<float, 4>;
constexpr int slabs = KeptBlock<float>::slabs;

/// Numbers the slabs along both axes. Any numbering that never falls keeps the index right; one
/// that spans the first wave's cores makes it useful.
class Slabs {
 public:
  Slabs() = default;

  explicit Slabs(std::span<const Core> cores) {
    constexpr float far = 1e30F;
    for (int axis = 0; axis < 2; ++axis) {
      float low = far;
      float high = -far;
      for (const Core& core : cores) {
        const float edge = axis == 0 ? core.left : core.top;
        if (magnitude(edge) < far) low = std::min(low, edge), high = std::max(high, edge);
      }
      low_[axis] = low_[axis + 2] = low;
      scale_[axis] = scale_[axis + 2] = slabs / std::max(high - low, 1 / far);
    }
  }

  /// `position` is not NaN.
  [[nodiscard]] HWY_INLINE int of(int edge, float position) const {
    const float slab = (position - low_[edge]) * scale_[edge];
    const float above = slab > 0 ? slab : 0;
    return static_cast<int>(above < slabs - 1 ? above : slabs - 1);
  }

 private:
  Edges low_{};
  Edges scale_{};
};

/// What an image's buckets share.
template <class Real>
struct BlockPool {
  KeptBlock<Real>* blocks;
  int32_t* next;  ///< for each block, the one after it in its bucket
  Slabs slabs = {};
  std::atomic<int32_t> taken = 0;
};

/// The boxes that one bucket has kept.
template <class Real>
class alignas(64) Bucket {
 public:
  [[nodiscard]] HWY_INLINE bool suppresses(const BlockPool<Real>& pool, const NmsImage& image,
                                           const Candidate<Real>& candidate,
                                           const Core& core) const {
    const int left = pool.slabs.of(0, core.left);
    const int top = pool.slabs.of(1, core.top);
    const int right = pool.slabs.of(2, core.right);
    const int bottom = pool.slabs.of(3, core.bottom);
    int32_t number = first_;
    for (int32_t unseen = count_; unseen > 0; unseen -= Block::size) {
      const Block& block = pool.blocks[number];
      if (unseen > Block::size) number = pool.next[number];
      uint64_t near[Block::words];
      const hn::CappedTag<uint64_t, Block::words> words;
      auto any = hn::Zero(words);
      for (size_t at = 0; at < Block::words; at += hn::Lanes(words)) {
        const auto reach = [&](int edge, int slab)
                               HWY_ATTR { return hn::Load(words, block.reaches[edge][slab] + at); };
        const auto all = hn::And(hn::And(reach(0, right), reach(1, bottom)),
                                 hn::And(reach(2, left), reach(3, top)));
        hn::StoreU(all, words, near + at);
        any = hn::Or(any, all);
      }
      if (unseen >= Block::size && hn::AllTrue(words, hn::Eq(any, hn::Zero(words)))) continue;
      for (int word = 0; word < Block::words && 64 * word < unseen; ++word) {
        // A word is indexed once it is full.
        const int count = unseen - 64 * word;
        const uint64_t bits = count < 64 ? (uint64_t{1} << count) - 1 : near[word];
        if (any_suppresses(block, 64 * word, bits, image, candidate, core)) return true;
      }
    }
    return false;
  }

  void keep(BlockPool<Real>& pool, const Candidate<Real>& candidate, const Core& core) {
    const int at = count_ % Block::size;
    if (at == 0) {
      const int32_t fresh = pool.taken++;
      (count_ == 0 ? first_ : pool.next[last_]) = fresh;
      last_ = fresh;
    }
    Block& block = pool.blocks[last_];
    const auto edges = bits_as<Edges>(core);
    for (int edge = 0; edge < 4; ++edge) block.edges[edge][at] = edges[edge];
    block.candidates[at] = candidate;
    if (++count_ % 64 == 0) index_word(pool.slabs, block, at / 64);
  }

 private:
  using Block = KeptBlock<Real>;

  /// `bits` marks the boxes, from number `first` on, that may be near.
  static HWY_INLINE bool any_suppresses(const Block& block, int first, uint64_t bits,
                                        const NmsImage& image, const Candidate<Real>& candidate,
                                        const Core& core) {
    const hn::CappedTag<float, 16> floats;
    constexpr int lanes = hn::MaxLanes(floats);
    while (bits != 0) {
      const int at = __builtin_ctzll(bits) / lanes * lanes;
      const auto edge = [&](int which)
                            HWY_ATTR { return hn::Load(floats, block.edges[which] + first + at); };
      const auto across = hn::And(hn::Le(edge(0), hn::Set(floats, core.right)),
                                  hn::Ge(edge(2), hn::Set(floats, core.left)));
      const auto down = hn::And(hn::Le(edge(1), hn::Set(floats, core.bottom)),
                                hn::Ge(edge(3), hn::Set(floats, core.top)));
      uint8_t mask[8] = {};
      hn::StoreMaskBits(floats, hn::And(across, down), mask);
      for (uint64_t touching = (mask[0] | mask[1] << 8) & bits >> at; touching != 0;
           touching &= touching - 1) {
        if (image.suppresses(block.candidates[first + at + __builtin_ctzll(touching)], candidate))
          return true;
      }
      bits &= ~(((uint64_t{1} << lanes) - 1) << at);
    }
    return false;
  }

  static void index_word(const Slabs& numbering, Block& block, int word) {
    for (int edge = 0; edge < 4; ++edge) {
      uint64_t within[slabs] = {};
      for (int bit = 0; bit < 64; ++bit) {
        within[numbering.of(edge, block.edges[edge][64 * word + bit])] |= uint64_t{1} << bit;
      }
      uint64_t so_far = 0;
      for (int step = 0; step < slabs; ++step) {
        const int slab = edge < 2 ? step : slabs - 1 - step;
        block.reaches[edge][slab][word] = so_far |= within[slab];
      }
    }
  }

  int32_t count_ = 0;
  int32_t first_ = 0;
  int32_t last_ = 0;
};

template <class Real>
class Engine {
 public:
  explicit Engine(const NmsTask& task)
      : task_(task),
        job_(task.job),
        image_(task.image()),
        candidates_(array_at<Candidate<Real>>(task.scratch, task.layout.candidates)),
        pool_{array_at<KeptBlock<Real>>(task.scratch, task.layout.blocks),
              array_at<int32_t>(task.scratch, task.layout.next_blocks)} {}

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
        const std::span<Key> wave = best.first(std::min(wanted, best.size()));
        settle(wave);
        best = best.subspan(wave.size());
      }
    }
    return kept_;
  }

 private:
  [[nodiscard]] bool is_done() const { return kept_ == job_.max_out; }

  void settle(std::span<const Key> wave) {
    const auto count = static_cast<int>(wave.size());
    const int threads = task_.layout.buckets > 1 && count >= nms_wave / 4 ? task_.threads : 1;
    constexpr int each = 256;
    parallel_for(ceil_div(count, each), threads, [&](int64_t part) {
      for (int64_t at = part * each; at < std::min<int64_t>(count, (part + 1) * each); ++at) {
        Candidate<Real>& candidate = candidates_[at];
        stands_[at] = image_.decode(wave[at], candidate);
        cores_[at] = stands_[at] ? core_of(candidate.box, job_.iou_threshold) : Core::nowhere();
      }
    });
    if (pool_.taken == 0) pool_.slabs = Slabs({cores_, wave.size()});
    deal(count);
    parallel_for(task_.layout.buckets, threads, [&](int64_t bucket) { settle_bucket(bucket); });
    for (int at = 0; at < count && !is_done(); ++at) {
      if (stands_[at])
        image_.write_kept(kept_++, wave[at], candidates_[at].box, image_.score_of(wave[at]));
    }
  }

  /// Chains the candidates of each bucket, the best first. A core that is nowhere meets no other.
  void deal(int count) {
    std::fill_n(heads_, task_.layout.buckets, -1);
    for (int at = count - 1; at >= 0; --at) {
      if (cores_[at].left != cores_[at].left) continue;
      // Multiplying by the golden ratio spreads any run of evenly spaced groups.
      const uint64_t spread =
          static_cast<uint64_t>(candidates_[at].group) * 0x9E3779B97F4A7C15 >> 32;
      links_[at] =
          std::exchange(heads_[spread * task_.layout.buckets >> 32], static_cast<int16_t>(at));
    }
  }

  void settle_bucket(int64_t number) {
    Bucket<Real>& bucket = buckets_[number];
    for (int at = heads_[number]; at >= 0; at = links_[at]) {
      if (bucket.suppresses(pool_, image_, candidates_[at], cores_[at])) {
        stands_[at] = false;
      } else {
        bucket.keep(pool_, candidates_[at], cores_[at]);
      }
    }
  }

  Bucket<Real> buckets_[most_nms_buckets];
  Core cores_[nms_wave];
  bool stands_[nms_wave];
  int16_t links_[nms_wave];
  int16_t heads_[most_nms_buckets];
  const NmsTask& task_;
  const NmsJob& job_;
  const NmsImage image_;
  Candidate<Real>* candidates_;
  BlockPool<Real> pool_;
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

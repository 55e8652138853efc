// The boxes that the CPU's NMS has kept, and how candidates meet them. Each 64 are indexed by where
// their cores are, and then sift all the candidates that wait; the latest few are compared with
// each candidate, a vector at a time.
#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/workspace.hpp"
#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"

#if defined(SIEVELET_CPU_NMS_BUCKETS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SIEVELET_CPU_NMS_BUCKETS_INL_H
#undef SIEVELET_CPU_NMS_BUCKETS_INL_H
#else
#define SIEVELET_CPU_NMS_BUCKETS_INL_H
#endif

#include <hwy/highway.h>

#include "cpu/masks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {

using Edges = std::array<float, 4>;
inline constexpr int slabs = KeptBlock<float>::slabs;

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

  [[nodiscard]] HWY_INLINE uint8_t of(int edge, float position) const {
    const float slab = (position - low_[edge]) * scale_[edge];
    const float above = slab > 0 ? slab : 0;
    return static_cast<uint8_t>(above < slabs - 1 ? above : slabs - 1);
  }

 private:
  Edges low_{};
  Edges scale_{};
};

/// What an image's buckets share: the wave, and the room for kept boxes.
template <class Real>
struct Wave {
  explicit Wave(const NmsTask& task)
      : image(task.image()),
        candidates(array_at<Candidate<Real>>(task.scratch, task.layout.candidates)),
        blocks(array_at<KeptBlock<Real>>(task.scratch, task.layout.blocks)),
        next_blocks(array_at<int32_t>(task.scratch, task.layout.next_blocks)) {}

  void read(std::span<const Key> keys) {
    const auto count = static_cast<int>(keys.size());
    for (int at = 0; at < count; ++at) stands[at] = image.decode(keys[at], candidates[at]);
    for (int at = 0; at < count; ++at) cores[at] = image.core(candidates[at].box);
    if (taken_blocks == 0) numbering = Slabs({cores, keys.size()});
    const Slabs own = numbering;  // which no store can change, so that the loop vectorises
    for (int at = 0; at < count; ++at) {
      const auto [left, top, right, bottom] = cores[at];
      slabs[at] = {own.of(0, left), own.of(1, top), own.of(2, right), own.of(3, bottom)};
    }
  }

  const NmsImage image;
  Candidate<Real>* candidates;
  KeptBlock<Real>* blocks;
  int32_t* next_blocks;  ///< for each, the one after it in its bucket
  std::atomic<int32_t> taken_blocks = 0;
  Slabs numbering;
  Core cores[nms_wave];
  std::array<uint8_t, 4> slabs[nms_wave];  ///< of each core's edges
  bool stands[nms_wave];
};

/// Candidates by their places in the wave, the best first.
using Places = std::span<int16_t>;

/// The boxes that one bucket has kept.
template <class Real>
class alignas(64) Bucket {
 public:
  static constexpr int share = 256;  ///< the candidates that one thread sifts at a time

  [[nodiscard]] int32_t count() const { return count_; }

  void settle(Wave<Real>& wave, Places waiting, int threads) {
    sift_by_earlier_waves(wave, waiting, threads);
    waiting = standing(wave, waiting);
    while (!waiting.empty()) {
      const int place = waiting.front();
      waiting = waiting.subspan(1);
      if (latest_suppress(wave, place)) {
        wave.stands[place] = false;
        continue;
      }
      keep(wave, place);
      if (count_ % 64 == 0) waiting = sift_by_latest(wave, waiting);
    }
  }

  /// As `settle`, where a box suppresses others whether or not it stands.
  void settle_all_pairs(Wave<Real>& wave, Places places, int threads) {
    sift_by_earlier_waves(wave, places, threads);
    for (size_t at = 0; at < places.size(); ++at) {
      const int place = places[at];
      wave.stands[place] = wave.stands[place] && !latest_suppress(wave, place);
      keep(wave, place);
      if (count_ % 64 != 0) continue;
      int16_t later[nms_wave];
      sift_by_latest(wave,
                     standing(wave, {later, std::ranges::copy(places.subspan(at + 1), later).out}));
    }
  }

 private:
  using Block = KeptBlock<Real>;

  void sift_by_earlier_waves(Wave<Real>& wave, Places waiting, int threads) const {
    parallel_for(count_ < 64 ? 0 : ceil_div(waiting.size(), share), threads, [&](size_t part) {
      int16_t copy[share];
      const Places some(copy, std::min<size_t>(share, waiting.size() - part * share));
      std::copy_n(waiting.begin() + part * share, some.size(), copy);
      sift_by_all(wave, some);
    });
  }

  /// Indexes the word that has just been filled, and returns those of `waiting` that outlast it.
  Places sift_by_latest(Wave<Real>& wave, Places waiting) const {
    const int word = (count_ - 1) % Block::size / 64;
    index_word(wave.numbering, wave.blocks[last_], word);
    sift_by_word(wave, wave.blocks[last_], word, waiting);
    return standing(wave, waiting);
  }

  // Whether a candidate meets a box is as good as random, so these loops do not branch on it.

  static Places standing(const Wave<Real>& wave, Places places) {
    size_t count = 0;
    for (const int16_t place : places) places[count] = place, count += wave.stands[place];
    return places.first(count);
  }

  void sift_by_all(Wave<Real>& wave, Places waiting) const {
    int32_t number = first_;
    for (int32_t unseen = count_; unseen >= 64 && !waiting.empty(); unseen -= Block::size) {
      const Block& block = wave.blocks[number];
      if (unseen > Block::size) number = wave.next_blocks[number];
      int16_t room[nms_wave];
      Places near = unseen >= Block::size ? near_block(wave, block, waiting, room) : waiting;
      const size_t before = near.size();
      for (int word = 0; word < std::min(Block::words, unseen / 64); ++word) {
        if (sift_by_word(wave, block, word, near)) near = standing(wave, near);
      }
      if (unseen > Block::size && near.size() < before) waiting = standing(wave, waiting);
    }
  }

  /// Those of `places` that the index of a full block does not rule out.
  static Places near_block(const Wave<Real>& wave, const Block& block, Places places,
                           int16_t* room) {
    const hn::CappedTag<uint64_t, Block::words> words;
    size_t count = 0;
    for (const int16_t place : places) {
      const std::array<uint8_t, 4> slab = wave.slabs[place];
      auto any = hn::Zero(words);
      for (size_t at = 0; at < Block::words; at += hn::Lanes(words)) {
        const auto reach = [&](int edge) HWY_ATTR {
          return hn::Load(words, block.reaches[edge][slab[(edge + 2) % 4]] + at);
        };
        any = hn::Or(any, hn::And(hn::And(reach(0), reach(1)), hn::And(reach(2), reach(3))));
      }
      room[count] = place;
      count += !hn::AllTrue(words, hn::Eq(any, hn::Zero(words)));
    }
    return {room, count};
  }

  /// Strikes out those of `places` that one of 64 indexed boxes suppresses; true if there are any.
  static bool sift_by_word(Wave<Real>& wave, const Block& block, int word, Places places) {
    int16_t probed[nms_wave];
    uint64_t untried[nms_wave];
    size_t count = 0;
    for (const int16_t place : places) {
      const auto [left, top, right, bottom] = wave.slabs[place];
      uint64_t near = block.reaches[0][right][word] & block.reaches[1][bottom][word] &
                      block.reaches[2][left][word] & block.reaches[3][top][word];
      // Where the slabs are too coarse to help, vectors are quicker than exact tests.
      if (HWY_UNLIKELY(hwy::PopCount(near) > 12))
        near = touching(block, word, 64, wave.cores[place]);
      probed[count] = place, untried[count] = near;
      count += near != 0;
    }
    bool strikes = false;
    // In each round every candidate tries one more box.
    while (count > 0) {
      for (size_t i = 0, end = std::exchange(count, 0); i < end; ++i) {
        const int16_t place = probed[i];
        const uint64_t near = untried[i];
        const bool falls = wave.image.suppresses(
            block.candidates[64 * word + __builtin_ctzll(near)], wave.candidates[place]);
        wave.stands[place] = !falls;
        strikes |= falls;
        probed[count] = place, untried[count] = near & (near - 1);
        count += !falls & (untried[count] != 0);
      }
    }
    return strikes;
  }

  /// A bit for each of a word's first `count` cores that touches `core`.
  static HWY_INLINE uint64_t touching(const Block& block, int word, int count, const Core& core) {
    const hn::CappedTag<float, 16> floats;
    uint64_t bits = 0;
    for (int at = 0; at < count; at += hn::MaxLanes(floats)) {
      const auto edge = [&](int which) HWY_ATTR {
        return hn::Load(floats, block.edges[which] + 64 * word + at);
      };
      const auto across = hn::And(hn::Le(edge(0), hn::Set(floats, core.right)),
                                  hn::Ge(edge(2), hn::Set(floats, core.left)));
      const auto down = hn::And(hn::Le(edge(1), hn::Set(floats, core.bottom)),
                                hn::Ge(edge(3), hn::Set(floats, core.top)));
      bits |= uint64_t{bits_of(floats, hn::And(across, down))} << at;
    }
    return count < 64 ? bits & ((uint64_t{1} << count) - 1) : bits;
  }

  /// Whether one of the boxes that are not yet indexed suppresses the candidate.
  [[nodiscard]] bool latest_suppress(const Wave<Real>& wave, int place) const {
    const Block& block = wave.blocks[last_];
    const int word = count_ % Block::size / 64;
    for (uint64_t near = touching(block, word, count_ % 64, wave.cores[place]); near != 0;
         near &= near - 1) {
      if (wave.image.suppresses(block.candidates[64 * word + __builtin_ctzll(near)],
                                wave.candidates[place]))
        return true;
    }
    return false;
  }

  void keep(Wave<Real>& wave, int place) {
    const int at = count_ % Block::size;
    if (at == 0) {
      const int32_t fresh = wave.taken_blocks++;
      (count_ == 0 ? first_ : wave.next_blocks[last_]) = fresh;
      last_ = fresh;
    }
    Block& block = wave.blocks[last_];
    const auto edges = bits_as<Edges>(wave.cores[place]);
    for (int edge = 0; edge < 4; ++edge) block.edges[edge][at] = edges[edge];
    block.candidates[at] = wave.candidates[place];
    ++count_;
  }

  static void index_word(const Slabs& numbering, Block& block, int word) {
    for (int edge = 0; edge < 4; ++edge) {
      uint8_t numbers[64];
      for (int bit = 0; bit < 64; ++bit)
        numbers[bit] = numbering.of(edge, block.edges[edge][64 * word + bit]);
      uint64_t within[slabs] = {};
      for (int bit = 0; bit < 64; ++bit) within[numbers[bit]] |= uint64_t{1} << bit;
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

}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

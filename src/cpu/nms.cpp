// The NMS engine on the CPU. Each candidate meets only the boxes kept so far, a vector of their
// cores at a time, and the exact test runs where cores touch.
#include <algorithm>
#include <span>

#include "core/nms_image.hpp"
#include "core/workspace.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/nms.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The cores of 16 kept boxes, edge by edge.
struct CoreBlock {
  static constexpr int size = 16;
  float left[size];
  float top[size];
  float right[size];
  float bottom[size];
};

template <class Real>
class Engine {
 public:
  Engine(const NmsJob& job, const NmsImage& image, const NmsPlan& plan, std::byte* scratch)
      : job_(job),
        image_(image),
        counts_(array_at<int32_t>(scratch, plan.counters)),
        keys_(array_at<Key>(scratch, plan.keys[0])),
        cores_(array_at<CoreBlock>(scratch, plan.kept_cores)),
        tags_(array_at<int32_t>(scratch, plan.kept_tags)),
        scores_(array_at<float>(scratch, plan.kept_tags)),
        candidates_(array_at<Candidate<Real>>(scratch, plan.kept_candidates)) {}

  void run() {
    const std::span<Key> keys = collect();
    const int32_t kept = job_.soft ? suppress_softly(keys) : suppress(keys);
    for (int32_t slot = kept; slot < job_.max_out; ++slot) image_.write_padding(slot);
    image_.write_count(kept);
  }

 private:
  std::span<Key> collect() {
    std::fill_n(counts_, job_.lists(), 0);
    for (int32_t box = 0, boxes = image_.box_count(); box < boxes; ++box) {
      const Summary summary = job_.summarizes() ? image_.summarize(box) : Summary{};
      for (int32_t choice = 0; choice < job_.labels(); ++choice) {
        Key key{};
        if (!image_.collect(box, choice, summary, key)) continue;
        const int list = job_.list_of(box, key.label);
        keys_[job_.list_start(list) + counts_[list]++] = key;
      }
    }
    Key* end = keys_;
    for (int list = 0; list < job_.lists(); ++list) {
      Key* first = keys_ + job_.list_start(list);
      Key* cut = first + std::min(counts_[list], job_.top_k);
      std::nth_element(first, cut, first + counts_[list]);
      end = first == end ? cut : std::copy(first, cut, end);
    }
    return {keys_, end};
  }

  [[nodiscard]] bool is_suppressed(const Candidate<Real>& candidate, const Core& core,
                                   int32_t kept) const {
    const hn::CappedTag<float, CoreBlock::size> floats;
    const hn::RebindToSigned<decltype(floats)> integers;
    constexpr int lanes = hn::MaxLanes(floats);
    const auto tag = hn::Set(integers, static_cast<int32_t>(candidate.group));
    for (int32_t first = 0; first < kept; first += lanes) {
      const CoreBlock& block = cores_[static_cast<uint32_t>(first) / CoreBlock::size];
      const uint32_t at = static_cast<uint32_t>(first) % CoreBlock::size;
      const auto across =
          hn::And(hn::Le(hn::Load(floats, block.left + at), hn::Set(floats, core.right)),
                  hn::Ge(hn::Load(floats, block.right + at), hn::Set(floats, core.left)));
      const auto down =
          hn::And(hn::Le(hn::Load(floats, block.top + at), hn::Set(floats, core.bottom)),
                  hn::Ge(hn::Load(floats, block.bottom + at), hn::Set(floats, core.top)));
      auto near = hn::And(across, down);
      if (hn::AllFalse(floats, near)) continue;
      near = hn::And(near, hn::RebindMask(floats, hn::Eq(hn::Load(integers, tags_ + first), tag)));
      uint64_t bits = 0;
      hn::StoreMaskBits(floats, near, reinterpret_cast<uint8_t*>(&bits));
      for (; bits != 0; bits &= bits - 1) {
        const int32_t other = first + __builtin_ctzll(bits);
        if (other < kept && image_.suppresses(candidates_[other], candidate)) return true;
      }
    }
    return false;
  }

  void keep(int32_t slot, const Candidate<Real>& candidate, const Core& core) {
    CoreBlock& block = cores_[slot / CoreBlock::size];
    const int at = slot % CoreBlock::size;
    block.left[at] = core.left;
    block.top[at] = core.top;
    block.right[at] = core.right;
    block.bottom[at] = core.bottom;
    tags_[slot] = static_cast<int32_t>(candidate.group);
    candidates_[slot] = candidate;
  }

  int32_t suppress(std::span<Key> keys) {
    int32_t kept = 0;
    // Sorting goes only as far as `max_out` makes it, in stretches that grow fourfold.
    for (size_t stretch = 4 * size_t(job_.max_out); !keys.empty() && kept < job_.max_out;
         stretch *= 4) {
      const std::span<Key> best = keys.first(std::min(stretch, keys.size()));
      std::nth_element(keys.begin(), keys.begin() + std::ssize(best), keys.end());
      std::sort(best.begin(), best.end());
      keys = keys.subspan(best.size());
      for (const Key& key : best) {
        Candidate<Real> candidate{};
        if (!image_.decode(key, candidate)) continue;
        const Core core = core_of(candidate.box, job_.iou_threshold);
        if (is_suppressed(candidate, core, kept)) continue;
        keep(kept, candidate, core);
        image_.write_kept(kept, key, candidate.box, image_.score_of(key));
        if (++kept == job_.max_out) break;
      }
    }
    return kept;
  }

  int32_t suppress_softly(std::span<Key> keys) {
    size_t left = keys.size();
    for (size_t at = 0; at < left; ++at) {
      image_.decode(keys[at], candidates_[at]);
      scores_[at] = image_.score_of(keys[at]);
    }
    const auto drop = [&](size_t at) {
      --left;
      keys[at] = keys[left], candidates_[at] = candidates_[left], scores_[at] = scores_[left];
    };
    const auto contender = [&](size_t at) {
      return Key{falling_order<uint32_t>(scores_[at]), keys[at].index, 0};
    };
    int32_t kept = 0;
    for (; left > 0 && kept < job_.max_out; ++kept) {
      size_t best = 0;
      for (size_t at = 1; at < left; ++at) best = contender(at) < contender(best) ? at : best;
      const Candidate<Real> chosen = candidates_[best];
      image_.write_kept(kept, keys[best], chosen.box, scores_[best]);
      drop(best);
      for (size_t at = left; at-- > 0;) {
        scores_[at] = image_.decayed(scores_[at], chosen, candidates_[at]);
        if (!image_.passes(scores_[at])) drop(at);
      }
    }
    return kept;
  }

  const NmsJob& job_;
  const NmsImage& image_;
  int32_t* counts_;
  Key* keys_;
  CoreBlock* cores_;
  int32_t* tags_;
  float* scores_;
  Candidate<Real>* candidates_;
};

void suppress_image(const NmsJob& job, int32_t index, const NmsPlan& plan, std::byte* scratch) {
  int64_t starts[NmsJob::field_count];
  for (int name = 0; name < NmsJob::field_count; ++name) {
    starts[name] = NmsImage::start_of(job, name, index);
  }
  const NmsImage image(job, starts);
  if (job.is_double()) return Engine<double>(job, image, plan, scratch).run();
  Engine<float>(job, image, plan, scratch).run();
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(suppress_image);

void suppress(const Context&, const NmsJob& job, const NmsPlan& plan, std::byte* scratch) {
  const double work = 30.0 * job.images * job.box_count * job.class_count;
  parallel_for(plan.teams, threads_for(work), [&](int64_t team) {
    for (auto index = static_cast<int32_t>(team); index < job.images; index += plan.teams) {
      HWY_DYNAMIC_DISPATCH(suppress_image)(job, index, plan, scratch + team * plan.team_bytes);
    }
  });
}

}  // namespace sievelet::cpu
#endif

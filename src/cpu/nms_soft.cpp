// Soft-NMS on the CPU. Each choice changes the scores, so nothing is sorted ahead.
#include "core/interruption.hpp"
#include "core/workspace.hpp"
#include "cpu/nms_steps.hpp"

namespace sievelet::cpu {
namespace {

template <class Real>
int32_t decay_scores(const NmsTask& task, std::span<Key> keys) {
  const NmsImage image = task.image();
  auto* candidates = array_at<Candidate<Real>>(task.scratch, task.layout.candidates);
  auto* scores = array_at<float>(task.scratch, task.layout.scores);
  size_t left = keys.size();
  for (size_t at = 0; at < left; ++at) {
    image.decode(keys[at], candidates[at]);
    scores[at] = image.score_of(keys[at]);
  }
  const auto drop = [&](size_t at) {
    --left;
    keys[at] = keys[left], candidates[at] = candidates[left], scores[at] = scores[left];
  };
  const auto contender = [&](size_t at) {
    return Key{falling_order<uint32_t>(scores[at]), keys[at].index, 0};
  };
  int32_t kept = 0;
  for (; left > 0 && kept < task.job.max_out; ++kept) {
    check_interruption();
    size_t best = 0;
    for (size_t at = 1; at < left; ++at) best = contender(at) < contender(best) ? at : best;
    const Candidate<Real> chosen = candidates[best];
    image.write_kept(kept, keys[best], chosen.box, scores[best]);
    drop(best);
    for (size_t at = left; at-- > 0;) {
      scores[at] = image.decayed(scores[at], chosen, candidates[at]);
      if (!image.passes(scores[at])) drop(at);
    }
  }
  return kept;
}

}  // namespace

int32_t suppress_softly(const NmsTask& task, std::span<Key> keys) {
  return task.job.is_double() ? decay_scores<double>(task, keys) : decay_scores<float>(task, keys);
}

}  // namespace sievelet::cpu

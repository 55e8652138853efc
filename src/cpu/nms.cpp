// NMS on the CPU: sharing out the images, sorting, and Soft-NMS.
#include <algorithm>
#include <bit>
#include <numeric>

#include "core/workspace.hpp"
#include "cpu/kernels.hpp"
#include "cpu/nms_steps.hpp"
#include "cpu/threads.hpp"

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

void suppress_image(const NmsJob& job, int32_t index, const CpuNmsScratch& layout,
                    std::byte* scratch, int threads) {
  int64_t starts[NmsJob::field_count];
  for (int name = 0; name < NmsJob::field_count; ++name) {
    starts[name] = NmsImage::start_of(job, name, index);
  }
  const NmsTask task{job, starts, layout, scratch, threads};
  const auto suppress = !job.soft         ? suppress_greedily
                        : job.is_double() ? decay_scores<double>
                                          : decay_scores<float>;
  const int32_t kept = suppress(task, collect_keys(task));
  const NmsImage image = task.image();
  for (int32_t slot = kept; slot < job.max_out; ++slot) image.write_padding(slot);
  image.write_count(kept);
}

}  // namespace

void sort_keys(std::span<Key> keys, Key* spare) {
  if (keys.size() < 64) return std::sort(keys.begin(), keys.end());
  // Two radix passes on the leading bits in which the orders differ leave few keys to compare.
  uint64_t least = UINT64_MAX;
  uint64_t most = 0;
  for (const Key& key : keys) least = std::min(least, key.order), most = std::max(most, key.order);
  constexpr int most_bits = 11;
  const int bits = std::min<int>(most_bits, std::bit_width(keys.size()) / 2 + 4);
  const int shift = std::max<int>(0, static_cast<int>(std::bit_width(most - least)) - 2 * bits);
  const auto lead = [=](const Key& key) { return (key.order - least) >> shift; };
  const uint32_t digits = 1U << bits;
  uint32_t places[2][1 << most_bits];
  for (uint32_t* counts : places) std::fill_n(counts, digits, 0);
  for (const Key& key : keys) ++places[0][lead(key) & (digits - 1)], ++places[1][lead(key) >> bits];
  for (uint32_t* counts : places) std::exclusive_scan(counts, counts + digits, counts, 0U);
  for (const Key& key : keys) spare[places[0][lead(key) & (digits - 1)]++] = key;
  for (const Key& key : std::span(spare, keys.size())) keys[places[1][lead(key) >> bits]++] = key;
  for (auto first = keys.begin(), end = first; first != keys.end(); first = end) {
    while (++end != keys.end() && lead(*end) == lead(*first)) {
    }
    if (!std::is_sorted(first, end)) std::sort(first, end);
  }
}

void suppress(const Context&, const NmsJob& job, const NmsPlan& plan, std::byte* scratch) {
  const CpuNmsScratch layout(CpuNmsSize::of(job));
  const int threads = threads_for(30.0 * job.images * job.box_count * job.class_count);
  // Where images are too few for the threads, these share one image's boxes and classes instead.
  const bool shares_images = job.images == 1 || (layout.buckets > 1 && 2 * job.images <= threads);
  parallel_for(plan.teams, shares_images ? 1 : threads, [&](int64_t team) {
    for (int64_t index = team; index < job.images; index += plan.teams) {
      suppress_image(job, static_cast<int32_t>(index), layout, scratch + team * plan.team_bytes,
                     shares_images ? threads : 1);
    }
  });
}

}  // namespace sievelet::cpu

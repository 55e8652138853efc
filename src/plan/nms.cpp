#include "plan/nms.hpp"

#include <algorithm>
#include <bit>

#include "core/nms_image.hpp"
#include "core/workspace.hpp"
#include "plan/nms_cpu.hpp"

namespace sievelet {
namespace {

/// How many of each thing a team keeps.
struct Needs {
  int64_t lists;
  int64_t summaries;
  int64_t collected;
  int64_t selected;  ///< 0 where all that are collected go on
  int64_t kept;
  size_t candidate_bytes;

  static Needs of(const NmsJob& job) {
    return {.lists = job.lists(),
            .summaries = job.summarizes() && job.labels() > 1 ? job.box_count : 0,
            .collected = job.collected(),
            .selected = job.cuts() ? job.selected() : 0,
            .kept = job.suppressors(),
            .candidate_bytes =
                job.has_wide_boxes() ? sizeof(Candidate<double>) : sizeof(Candidate<float>)};
  }
};

int team_count(const DeviceFacts& device, int64_t images) {
  constexpr int most_cpu_teams = 16;
  const int most = device.architecture == Architecture::cpu ? most_cpu_teams : device.sms;
  return static_cast<int>(std::clamp<int64_t>(images, 1, most));
}

void place_arrays(NmsPlan& plan, const Needs& needs) {
  Regions regions;
  plan.counters = regions.reserve(NmsPlan::fixed_counters + needs.lists, sizeof(int32_t));
  plan.summaries = regions.reserve(needs.summaries, sizeof(Summary));
  plan.bounds = regions.reserve(needs.lists, sizeof(Key));
  plan.keys[0] = regions.reserve(needs.collected, sizeof(Key));
  plan.keys[1] = regions.reserve(needs.collected, sizeof(Key));
  plan.keys[2] = regions.reserve(needs.selected, sizeof(Key));
  plan.kept_cores = regions.reserve(round_up(needs.kept, nms_group), sizeof(Core));
  plan.kept_candidates = regions.reserve(needs.kept, needs.candidate_bytes);
  plan.kept_tags = regions.reserve(needs.kept, sizeof(int32_t));
  const int64_t waves = int64_t{2} * plan.team_size;
  plan.wave_cores = regions.reserve(waves * nms_group, sizeof(Core));
  plan.wave_candidates = regions.reserve(waves * nms_group, needs.candidate_bytes);
  plan.wave_tags = regions.reserve(waves * nms_group, sizeof(int32_t));
  plan.wave_states = regions.reserve(waves, sizeof(uint64_t));
  plan.has_bins = needs.kept > least_binned_boxes;
  if (plan.has_bins) {
    plan.bins = regions.reserve(std::bit_floor(static_cast<uint64_t>(needs.kept)), sizeof(NmsBin));
    plan.binned_candidates = regions.reserve(needs.kept, needs.candidate_bytes);
  }
  plan.team_bytes = regions.bytes();
}

size_t most_gpu_bytes(const DeviceFacts& device, int64_t images, const Needs& needs) {
  NmsPlan many{.teams = team_count(device, images)};
  place_arrays(many, needs);
  // Fewer images make larger teams, whose waves together never outgrow those of the whole device.
  NmsPlan waves{.team_size = device.sms};
  place_arrays(waves, {.candidate_bytes = needs.candidate_bytes});
  return many.bytes() + waves.bytes();
}

bool is_small(const DeviceFacts& device, const NmsJob& job) {
  const auto is = [&](NmsJob::Name name, DType dtype) { return job.fields[name].dtype == dtype; };
  return device.architecture == Architecture::sm90 && device.max_cluster >= least_small_cluster &&
         job.is_plain && job.images == 1 && job.box_count > 0 &&
         job.box_count <= most_small_boxes && job.max_out <= most_small_boxes &&
         job.dialect == Dialect::torchvision && !job.soft && !job.has_wide_boxes() &&
         !is(NmsJob::scores, DType::float64) &&
         (!job.by_class || is(NmsJob::classes, DType::int64));
}

}  // namespace

NmsPlan plan_nms(const DeviceFacts& device, const NmsJob& job) {
  if (!is_small(device, job)) return plan_general_nms(device, job);
  return {.team_size = std::min(ceil_div(job.box_count, nms_group), device.max_cluster),
          .clustered = true,
          .is_small = true};
}

NmsPlan plan_general_nms(const DeviceFacts& device, const NmsJob& job) {
  NmsPlan plan{.teams = team_count(device, job.images)};
  if (device.architecture == Architecture::cpu) {
    plan.team_bytes = CpuNmsScratch(CpuNmsSize::of(job)).bytes;
    return plan;
  }
  const int64_t groups = ceil_div(int64_t{job.box_count} * job.class_count, nms_group);
  plan.team_size = static_cast<int>(
      std::clamp<int64_t>(groups, 1, std::min(device.sms / plan.teams, max_team_size)));
  plan.clustered = device.architecture == Architecture::sm90 &&
                   plan.team_size <= std::min(12, device.max_cluster) &&
                   plan.teams * plan.team_size <= device.sms / 2;
  place_arrays(plan, Needs::of(job));
  return plan;
}

size_t most_nms_bytes(const DeviceFacts& device, const NmsJob& job) {
  NmsJob longest = job;
  longest.max_out = INT32_MAX;
  if (device.architecture == Architecture::cpu) return plan_nms(device, longest).bytes();
  return most_gpu_bytes(device, job.images, Needs::of(longest));
}

size_t most_nms_bytes(const DeviceFacts& device, int64_t images, int64_t boxes, int64_t labels) {
  const int64_t lists = std::max<int64_t>(labels, NmsJob::max_levels);
  const int64_t all = boxes * labels;
  if (device.architecture == Architecture::cpu) {
    // Soft-NMS takes less.
    const CpuNmsScratch scratch({lists, all, all, all, true, true, false});
    return team_count(device, images) * scratch.bytes;
  }
  return most_gpu_bytes(device, images, {lists, boxes, all, all, all, sizeof(Candidate<double>)});
}

}  // namespace sievelet

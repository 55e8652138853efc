#include "plan/nms.hpp"

#include <algorithm>

#include "core/nms_image.hpp"
#include "core/workspace.hpp"
#include "plan/nms_cpu.hpp"

namespace sievelet {
namespace {

/// How many of each thing a team keeps.
struct Needs {
  int64_t lists;
  int64_t summaries;
  int64_t candidates;
  int64_t kept;
  int key_arrays;
  size_t candidate_bytes;
};

int team_count(const DeviceFacts& device, int64_t images) {
  constexpr int most_cpu_teams = 16;
  const int most = device.architecture == Architecture::cpu ? most_cpu_teams : device.processors;
  return static_cast<int>(std::clamp<int64_t>(images, 1, most));
}

void place_arrays(NmsPlan& plan, const Needs& needs) {
  Regions regions;
  plan.counters = regions.reserve(NmsPlan::fixed_counters + needs.lists, sizeof(int32_t));
  plan.summaries = regions.reserve(needs.summaries, sizeof(Summary));
  for (int i = 0; i < needs.key_arrays; ++i) {
    plan.keys[i] = regions.reserve(needs.candidates, sizeof(Key));
  }
  plan.kept_cores = regions.reserve(round_up(needs.kept, nms_group), sizeof(Core));
  plan.kept_candidates = regions.reserve(needs.kept, needs.candidate_bytes);
  plan.kept_tags = regions.reserve(needs.kept, sizeof(int32_t));
  const int64_t waves = int64_t{2} * plan.team_size;
  plan.wave_cores = regions.reserve(waves * nms_group, sizeof(Core));
  plan.wave_candidates = regions.reserve(waves * nms_group, needs.candidate_bytes);
  plan.wave_tags = regions.reserve(waves * nms_group, sizeof(int32_t));
  plan.wave_states = regions.reserve(waves, sizeof(uint64_t));
  plan.team_bytes = regions.bytes();
}

}  // namespace

NmsPlan plan_nms(const DeviceFacts& device, const NmsJob& job) {
  NmsPlan plan{.teams = team_count(device, job.images)};
  if (device.architecture == Architecture::cpu) {
    plan.team_bytes = CpuNmsScratch(CpuNmsSize::of(job)).bytes;
    return plan;
  }
  const int64_t groups = ceil_div(int64_t{job.box_count} * job.class_count, nms_group);
  plan.team_size = static_cast<int>(
      std::clamp<int64_t>(groups, 1, std::min(device.processors / plan.teams, max_team_size)));
  plan.clustered = device.architecture == Architecture::sm90 &&
                   plan.team_size <= std::min(12, device.max_cluster) &&
                   plan.teams * plan.team_size <= device.processors / 2;
  place_arrays(plan, {.lists = job.lists(),
                      .summaries = job.summarizes() ? job.box_count : 0,
                      .candidates = job.candidates(),
                      .kept = job.soft ? job.candidates() : std::min(job.candidates(), job.max_out),
                      .key_arrays = job.cuts() ? 3 : 2,
                      .candidate_bytes =
                          job.is_double() ? sizeof(Candidate<double>) : sizeof(Candidate<float>)});
  return plan;
}

size_t most_nms_bytes(const DeviceFacts& device, int64_t images, int64_t boxes, int64_t labels) {
  const int64_t lists = std::max<int64_t>(labels, NmsJob::max_levels);
  if (device.architecture == Architecture::cpu) {
    // Soft-NMS takes less.
    const CpuNmsScratch scratch({lists, boxes * labels, boxes * labels, true, true, false});
    return team_count(device, images) * scratch.bytes;
  }
  const Needs needs{.lists = lists,
                    .summaries = boxes,
                    .candidates = boxes * labels,
                    .kept = boxes * labels,
                    .key_arrays = 3,
                    .candidate_bytes = sizeof(Candidate<double>)};
  NmsPlan many{.teams = team_count(device, images)};
  place_arrays(many, needs);
  // Fewer images make larger teams, whose waves together never outgrow those of the whole device.
  NmsPlan waves{.team_size = device.processors};
  place_arrays(waves, {0, 0, 0, 0, 0, needs.candidate_bytes});
  return many.bytes() + waves.bytes();
}

}  // namespace sievelet

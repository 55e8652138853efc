// How an NMS job is spread over a device, and where its scratch arrays lie.
#pragma once

#include "core/nms_job.hpp"
#include "device/facts.hpp"

namespace sievelet {

/// Candidates that one GPU block settles at a time, and the most blocks that share an image.
inline constexpr int nms_group = 32;
inline constexpr int max_team_size = 160;

/// The most candidates of one image.
inline constexpr int64_t max_candidates = int64_t{1} << 26;

/// Images go to teams, of blocks or of one CPU thread, and each team has scratch of its own.
struct NmsPlan {
  int teams = 1;
  int team_size = 1;
  /// Small teams on Hopper are clusters, which start and meet sooner than a cooperative launch.
  bool clustered = false;

  // Offsets in a team's scratch.
  size_t counters = 0;  ///< `fixed_counters`, then one for each list
  size_t summaries = 0;
  size_t keys[3] = {};
  size_t kept_cores = 0;
  size_t kept_candidates = 0;
  size_t kept_tags = 0;   ///< the low half of each group; in Soft-NMS, the scores
  size_t wave_cores = 0;  ///< like the three above, for two waves of a GPU team
  size_t wave_candidates = 0;
  size_t wave_tags = 0;
  size_t wave_states = 0;
  size_t team_bytes = 0;

  /// The barrier's has a cache line to itself.
  static constexpr int fixed_counters = 36;

  [[nodiscard]] size_t bytes() const { return teams * team_bytes; }
};

NmsPlan plan_nms(const DeviceFacts& device, const NmsJob& job);

/// Scratch bytes for any job with up to these sizes.
size_t most_nms_bytes(const DeviceFacts& device, int64_t images, int64_t boxes, int64_t labels);

}  // namespace sievelet

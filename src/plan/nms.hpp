// How an NMS job is spread over a device, and where its scratch arrays lie.
#pragma once

#include "core/nms_job.hpp"
#include "device/facts.hpp"

namespace sievelet {

/// Candidates that one GPU block settles at a time, and the most blocks that share an image.
inline constexpr int nms_group = 32;
inline constexpr int max_team_size = 160;

/// On Hopper, plain NMS of up to this many boxes runs in the shared memory of one cluster.
inline constexpr int most_small_boxes = 2048;
inline constexpr int least_small_cluster = 8;

/// From this many kept boxes on, a GPU team bins them in space.
inline constexpr int least_binned_boxes = 1 << 15;

/// A stretch of the binned boxes.
struct alignas(8) NmsBin {
  int32_t count;
  int32_t end;
};

/// The most candidates of one image.
inline constexpr int64_t max_candidates = int64_t{1} << 26;

/// Images go to teams, of blocks or of one CPU thread, and each team has scratch of its own.
struct NmsPlan {
  int teams = 1;
  int team_size = 1;
  /// Small teams on Hopper are clusters, which start and meet sooner than a cooperative launch.
  bool clustered = false;
  bool is_small = false;  ///< see `most_small_boxes`; such a plan has no scratch
  bool has_bins = false;

  // Offsets in a team's scratch.
  size_t counters = 0;  ///< `fixed_counters`, then one for each list
  size_t summaries = 0;
  size_t bounds = 0;    ///< the worst key that each list takes
  size_t keys[3] = {};  ///< collected, spare, and selected
  size_t kept_cores = 0;
  size_t kept_candidates = 0;
  size_t kept_tags = 0;   ///< the low half of each group; in Soft-NMS, the scores
  size_t wave_cores = 0;  ///< like the three above, for two waves of a GPU team
  size_t wave_candidates = 0;
  size_t wave_tags = 0;
  size_t wave_states = 0;
  size_t bins = 0;
  size_t binned_candidates = 0;
  size_t team_bytes = 0;

  /// The barrier's has a cache line to itself.
  static constexpr int fixed_counters = 36;

  [[nodiscard]] size_t bytes() const { return teams * team_bytes; }
};

NmsPlan plan_nms(const DeviceFacts& device, const NmsJob& job);

/// As `plan_nms`, but never `is_small`. Its scratch also covers the job on any part of the device.
NmsPlan plan_general_nms(const DeviceFacts& device, const NmsJob& job);

/// Scratch bytes for any job like this one with no more images or boxes, and any `max_out`.
size_t most_nms_bytes(const DeviceFacts& device, const NmsJob& job);

/// Likewise for a job with any options.
size_t most_nms_bytes(const DeviceFacts& device, int64_t images, int64_t boxes, int64_t labels);

}  // namespace sievelet

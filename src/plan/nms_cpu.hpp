// Where a CPU team's NMS scratch lies.
#pragma once

#include "core/nms_image.hpp"

namespace sievelet {

/// Sorted candidates that are decoded and settled at a time.
inline constexpr int nms_wave = 2048;

/// Groups are dealt to at most this many buckets, which are settled apart from each other.
inline constexpr int most_nms_buckets = 64;

/// Some kept boxes, with an index of where their cores are.
template <class Real>
struct KeptBlock {
  static constexpr int size = 256;
  static constexpr int words = size / 64;
  static constexpr int slabs = 64;  ///< that an image is cut into, along either axis

  /// For each edge and slab, a bit for each core: whether its left or top edge is in that slab or
  /// before it, and whether its right or bottom edge is in that slab or after it.
  alignas(64) uint64_t reaches[4][slabs][words];
  float edges[4][size];  ///< left, top, right and bottom
  Candidate<Real> candidates[size];
};

/// The most that one image has of each thing.
struct CpuNmsSize {
  int64_t lists;
  int64_t candidates;
  int64_t max_out;
  bool has_groups;
  bool is_double;
  bool soft;

  static CpuNmsSize of(const NmsJob& job) {
    return {job.lists(),     job.candidates(), job.max_out, job.by_class || job.by_level,
            job.is_double(), job.soft};
  }
};

struct CpuNmsScratch {
  explicit CpuNmsScratch(const CpuNmsSize& size);

  int buckets = 1;  ///< a power of two

  // Offsets.
  size_t counts = 0;  ///< of each list
  size_t keys = 0;
  size_t spare_keys = 0;
  size_t candidates = 0;  ///< of a wave, or all of them in Soft-NMS
  size_t scores = 0;      ///< in Soft-NMS
  size_t blocks = 0;
  size_t next_blocks = 0;
  size_t bytes = 0;
};

}  // namespace sievelet

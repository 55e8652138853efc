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

/// A candidate that meets this many kept boxes costs one thread as much as it would in a tree.
inline constexpr int least_meetings_for_tree = 2500;

/// The hulls of up to 16 nodes of the level below, or leaves. That of a missing one is NaN.
struct TreeNode {
  static constexpr int fanout = 16;
  static constexpr int axes = 4;
  static constexpr int most_levels = 7;  ///< enough for 2^32 candidates

  alignas(64) float lows[axes][fanout];
  float highs[axes][fanout];
};

/// Up to 16 boxes of about one size and position.
template <class Real>
struct TreeLeaf {
  alignas(64) Real left[TreeNode::fanout];
  Real top[TreeNode::fanout];
  Real right[TreeNode::fanout];
  Real bottom[TreeNode::fanout];
  Real area[TreeNode::fanout];

  [[nodiscard]] SIEVELET_INLINE Box<Real> at(int i) const {
    return {left[i], top[i], right[i], bottom[i], area[i]};
  }

  SIEVELET_INLINE void put(int i, const Box<Real>& box) {
    left[i] = box.left, top[i] = box.top, right[i] = box.right, bottom[i] = box.bottom;
    area[i] = box.area;
  }
};

/// The most that one image has of each thing.
struct CpuNmsSize {
  int64_t lists;
  int64_t collected;
  int64_t candidates;  ///< that outlast `top_k`
  int64_t suppressors;
  bool has_groups;
  bool is_wide;
  bool soft;

  static CpuNmsSize of(const NmsJob& job) {
    return {job.lists(),
            job.collected(),
            job.selected(),
            job.suppressors(),
            job.by_class || job.by_level,
            job.has_wide_boxes(),
            job.soft};
  }
};

struct CpuNmsScratch {
  explicit CpuNmsScratch(const CpuNmsSize& size);

  int buckets = 1;  ///< a power of two
  bool has_tree = false;

  // Offsets.
  size_t counts = 0;  ///< of each list
  size_t bounds = 0;  ///< the worst key that each list takes
  size_t keys = 0;
  size_t spare_keys = 0;
  size_t candidates = 0;  ///< of a wave, or all of them in Soft-NMS
  size_t scores = 0;      ///< in Soft-NMS
  size_t blocks = 0;
  size_t next_blocks = 0;
  struct {
    size_t candidates = 0;
    size_t slots = 0;
    size_t leaves = 0;
    size_t standing = 0;
    size_t nodes = 0;
  } tree;  ///< over the blocks, which it replaces
  size_t bytes = 0;
};

}  // namespace sievelet

// The candidates that are left once the CPU's NMS is keeping many boxes, in a tree by group, size
// and position. A kept box finds those that it suppresses there, so its work depends on its
// neighbours, and not on how many boxes were kept before it.
#include <algorithm>
#include <bit>
#include <limits>

#include "core/workspace.hpp"
#include "cpu/nms_extent.hpp"

#if defined(SIEVELET_CPU_NMS_TREE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SIEVELET_CPU_NMS_TREE_INL_H
#undef SIEVELET_CPU_NMS_TREE_INL_H
#else
#define SIEVELET_CPU_NMS_TREE_INL_H
#endif

#include <hwy/highway.h>

#include "cpu/masks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {

/// A candidate is named by its rank among the keys that the tree is built from.
template <class Real>
class CandidateTree {
 public:
  CandidateTree(const NmsTask& task, std::span<const Key> keys)
      : threshold_(task.job.iou_threshold),
        has_groups_(task.job.by_class || task.job.by_level),
        candidates_(array_at<Candidate<Real>>(task.scratch, task.layout.tree.candidates)),
        slots_(array_at<int32_t>(task.scratch, task.layout.tree.slots)),
        members_(array_at<Key>(task.scratch, task.layout.spare_keys)),
        leaves_(array_at<Leaf>(task.scratch, task.layout.tree.leaves)),
        standing_(array_at<uint16_t>(task.scratch, task.layout.tree.standing)),
        levels_{array_at<TreeNode>(task.scratch, task.layout.tree.nodes)} {
    const size_t count = find_members(task.image(), keys);
    static_assert(sizeof(Leaf) >= fanout * sizeof(Key));
    sort_keys({members_, count}, array_at<Key>(task.scratch, task.layout.tree.leaves));
    clear(levels_[0][0]);
    for (size_t first = 0; first < count; first += fanout) {
      fill_leaf(first / fanout, static_cast<int>(std::min<size_t>(fanout, count - first)));
    }
    for (size_t nodes = ceil_div(count, fanout * fanout); nodes > 1;
         nodes = ceil_div(nodes, fanout)) {
      add_level(nodes);
    }
  }

  /// Takes a candidate out of the tree. Null if it has been struck, or takes no part.
  HWY_INLINE const Candidate<Real>* take(size_t rank) {
    const int32_t slot = slots_[rank];
    if (slot < 0) return slot == alone ? candidates_ + rank : nullptr;
    const uint32_t bit = standing_[slot / fanout] & 1U << slot % fanout;
    standing_[slot / fanout] ^= bit;
    return bit != 0 ? candidates_ + rank : nullptr;
  }

  /// Strikes out every candidate that `kept` suppresses.
  HWY_INLINE void strike(const Candidate<Real>& kept) {
    const uint32_t root = 0;
    strike_below(top_, {&root, 1}, kept, Extent::of(kept, threshold_));
  }

 private:
  using Leaf = TreeLeaf<Real>;
  static constexpr int fanout = TreeNode::fanout;

  // In place of a slot in a leaf.
  static constexpr int32_t too_small = -1;
  static constexpr int32_t alone = -2;  ///< its core is nowhere, so it meets no other

  size_t find_members(const NmsImage& image, std::span<const Key> keys) {
    // Boxes are read at random, and the waits overlap only in a short loop.
    for (size_t rank = 0; rank < keys.size(); ++rank) {
      slots_[rank] = image.decode(keys[rank], candidates_[rank]) ? alone : too_small;
    }
    size_t count = 0;
    for (uint32_t rank = 0; rank < keys.size(); ++rank) {
      const Extent extent = Extent::of(candidates_[rank], threshold_);
      if (slots_[rank] == too_small || extent.is_nowhere()) continue;
      members_[count++] = {.order = extent.order(), .index = rank};
    }
    return count;
  }

  void fill_leaf(size_t number, int count) {
    const Key* members = members_ + number * fanout;
    Leaf& leaf = leaves_[number] = {};
    for (int i = 0; i < count; ++i) {
      leaf.put(i, candidates_[members[i].index].box);
      slots_[members[i].index] = static_cast<int32_t>(number * fanout + i);
    }
    standing_[number] = (1U << count) - 1;
    Extent hull = Extent::of(candidates_[members[0].index], threshold_);
    for (int i = 1; i < count; ++i) {
      hull.include(Extent::of(candidates_[members[i].index], threshold_));
    }
    adopt(levels_[0], number, hull);
  }

  /// Puts parents over the `count` nodes of the top level.
  void add_level(size_t count) {
    TreeNode* children = levels_[top_];
    levels_[++top_] = children + count;
    for (size_t number = 0; number < count; ++number) {
      Extent hull = child_of(children[number], 0);
      for (int i = 1; i < fanout; ++i) hull.include(child_of(children[number], i));
      adopt(levels_[top_], number, hull);
    }
  }

  static void clear(TreeNode& node) {
    for (int axis = 0; axis < TreeNode::axes; ++axis) {
      std::ranges::fill(node.lows[axis], std::numeric_limits<float>::quiet_NaN());
      std::ranges::fill(node.highs[axis], std::numeric_limits<float>::quiet_NaN());
    }
  }

  /// Gives a level its next child.
  static void adopt(TreeNode* level, size_t child, const Extent& hull) {
    TreeNode& node = level[child / fanout];
    if (child % fanout == 0) clear(node);
    for (int axis = 0; axis < TreeNode::axes; ++axis) {
      node.lows[axis][child % fanout] = hull.low[axis];
      node.highs[axis][child % fanout] = hull.high[axis];
    }
  }

  static HWY_INLINE Extent child_of(const TreeNode& node, int child) {
    Extent hull;
    for (int axis = 0; axis < TreeNode::axes; ++axis) {
      hull.low[axis] = node.lows[axis][child], hull.high[axis] = node.highs[axis][child];
    }
    return hull;
  }

  /// Goes down from some nodes a level at a time, so that the waits for memory overlap.
  HWY_NOINLINE void strike_below(int level, std::span<const uint32_t> numbers,
                                 const Candidate<Real>& kept, const Extent& extent) {
    uint32_t children[8 * fanout];
    for (size_t next = 0; next < numbers.size();) {
      size_t count = 0;
      for (; next < numbers.size() && count + fanout <= std::size(children); ++next) {
        for (uint32_t near = touching(levels_[level][numbers[next]], extent); near != 0;
             near &= near - 1) {
          children[count++] = numbers[next] * fanout + std::countr_zero(near);
        }
      }
      if (level > 0) {
        strike_below(level - 1, {children, count}, kept, extent);
      } else {
        strike_in({children, count}, kept);
      }
    }
  }

  /// A bit for each child whose hull touches `extent`.
  static HWY_INLINE uint32_t touching(const TreeNode& node, const Extent& extent) {
    const hn::CappedTag<float, fanout> floats;
    uint32_t bits = 0;
    for (int at = 0; at < fanout; at += hn::MaxLanes(floats)) {
      const auto along = [&](int axis) HWY_ATTR {
        return hn::And(
            hn::Le(hn::Load(floats, node.lows[axis] + at), hn::Set(floats, extent.high[axis])),
            hn::Ge(hn::Load(floats, node.highs[axis] + at), hn::Set(floats, extent.low[axis])));
      };
      const auto all = hn::And(hn::And(along(Extent::x), along(Extent::y)),
                               hn::And(along(Extent::area), along(Extent::group)));
      bits |= bits_of(floats, all) << at;
    }
    return bits;
  }

  HWY_INLINE void strike_in(std::span<uint32_t> leaves, const Candidate<Real> kept) {
    size_t count = 0;
    for (const uint32_t number : leaves) leaves[count] = number, count += standing_[number] != 0;
    for (const uint32_t number : leaves.first(count)) {
      uint32_t struck = overlapping(leaves_[number], kept.box) & standing_[number];
      for (uint32_t left = has_groups_ ? struck : 0; left != 0; left &= left - 1) {
        const int i = std::countr_zero(left);
        if (candidates_[members_[number * fanout + i].index].group != kept.group) struck ^= 1U << i;
      }
      standing_[number] ^= struck;
    }
  }

  /// A bit for each of a leaf's boxes whose IoU with `box` is above the threshold.
  [[nodiscard]] HWY_INLINE uint32_t overlapping(const Leaf& leaf, const Box<Real>& box) const {
    alignas(64) Real overlaps[fanout];
#pragma omp simd
    for (int i = 0; i < fanout; ++i) overlaps[i] = intersection_over_union(box, leaf.at(i));
    const hn::CappedTag<Real, fanout> reals;
    const auto threshold = hn::Set(reals, static_cast<Real>(threshold_));
    uint32_t bits = 0;
    for (int at = 0; at < fanout; at += hn::MaxLanes(reals)) {
      bits |= bits_of(reals, hn::Gt(hn::Load(reals, overlaps + at), threshold)) << at;
    }
    return bits;
  }

  const double threshold_;
  const bool has_groups_;
  Candidate<Real>* const candidates_;  ///< by rank
  int32_t* const slots_;               ///< by rank
  Key* const members_;                 ///< by slot, each with its rank as the index
  Leaf* const leaves_;
  uint16_t* const standing_;  ///< for each leaf, a bit for each slot that is not yet settled
  TreeNode* levels_[TreeNode::most_levels];  ///< from the leaves' parents up
  int top_ = 0;
};

}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

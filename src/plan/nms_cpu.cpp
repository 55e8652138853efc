#include "plan/nms_cpu.hpp"

#include <algorithm>
#include <bit>

#include "core/workspace.hpp"

namespace sievelet {

CpuNmsScratch::CpuNmsScratch(const CpuNmsSize& size) {
  const size_t candidate_bytes =
      size.is_wide ? sizeof(Candidate<double>) : sizeof(Candidate<float>);
  Regions regions;
  counts = regions.reserve(size.lists, sizeof(int32_t));
  bounds = regions.reserve(size.lists, sizeof(Key));
  keys = regions.reserve(size.collected, sizeof(Key));
  if (size.soft) {
    candidates = regions.reserve(size.candidates, candidate_bytes);
    scores = regions.reserve(size.candidates, sizeof(float));
    bytes = regions.bytes();
    return;
  }
  candidates = regions.reserve(std::min<int64_t>(size.candidates, nms_wave), candidate_bytes);
  spare_keys = regions.reserve(size.candidates, sizeof(Key));
  Regions in_tree = regions;

  const auto worthwhile = std::bit_floor(static_cast<uint64_t>(size.candidates / 128));
  if (size.has_groups)
    buckets = static_cast<int>(std::clamp<uint64_t>(worthwhile, 1, most_nms_buckets));
  // The last wave may keep more than `max_out`, and each bucket may have a block that is not full.
  const int64_t kept = std::min(size.candidates, size.suppressors + nms_wave);
  const int64_t block_count = kept / KeptBlock<float>::size + buckets;
  blocks = regions.reserve(block_count,
                           size.is_wide ? sizeof(KeptBlock<double>) : sizeof(KeptBlock<float>));
  next_blocks = regions.reserve(block_count, sizeof(int32_t));

  has_tree = std::min(size.candidates, size.suppressors) > least_meetings_for_tree;
  if (has_tree) {
    const int64_t leaves = ceil_div(size.candidates, TreeNode::fanout);
    tree.candidates = in_tree.reserve(size.candidates, candidate_bytes);
    tree.slots = in_tree.reserve(size.candidates, sizeof(int32_t));
    tree.leaves =
        in_tree.reserve(leaves, size.is_wide ? sizeof(TreeLeaf<double>) : sizeof(TreeLeaf<float>));
    tree.standing = in_tree.reserve(leaves, sizeof(uint16_t));
    tree.nodes =
        in_tree.reserve(leaves / (TreeNode::fanout - 1) + TreeNode::most_levels, sizeof(TreeNode));
  }
  bytes = std::max(regions.bytes(), in_tree.bytes());
}

}  // namespace sievelet

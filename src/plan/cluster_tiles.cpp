#include "plan/cluster_tiles.hpp"

#include <algorithm>

#include "plan/tiles.hpp"
#include "weights/blocks.hpp"

namespace sievelet {

Plan block_tiles(const Layout& layout, int tokens, int fused_gate, int tile_tokens,
                 int tile_features) {
  Plan plan{.tile_tokens = tile_tokens, .tile_features = tile_features};
  plan.token_tiles = ceil_div(tokens, tile_tokens);
  plan.feature_tiles =
      ceil_div(layout.features - fused_gate, fused_gate != 0 ? tile_features / 2 : tile_features);
  plan.blocks = plan.tiles = int64_t{plan.token_tiles} * plan.feature_tiles;
  return plan;
}

Plan cluster_plan(const DeviceFacts& device, const Layout& layout, Plan plan, int cluster) {
  plan.cluster = cluster;
  plan.blocks = plan.tiles * cluster;
  const BlockSteps along_k = BlockSteps::of(layout);
  const int steps = ceil_div(along_k.count, cluster);
  const int stage_bytes = along_k.stage_bytes(plan.tile_tokens, plan.tile_features);
  // Half of an SM's shared memory leaves room for a block of the next kernel; a quarter, for that
  // beside two of this one.
  const int fixed_bytes = blocks::ones_bytes + blocks::terms_bytes(128) + barrier_bytes;
  const bool crowded = plan.blocks > device.sms && plan.tile_tokens <= 32;
  // A block takes it all where the next kernel has SMs of its own, and where it is bound by its own
  // feed, so that no other can land beside it.
  constexpr int long_feed_bytes = 700'000;
  const int slots = cluster_slots(device, cluster);
  const bool alone = 2 * plan.blocks <= slots ||
                     (plan.blocks <= slots && int64_t{steps} * stage_bytes > long_feed_bytes);
  const int room = device.shared_bytes / (alone ? 1 : crowded ? 4 : 2) - 1024 - fixed_bytes;
  plan.stages = std::clamp(std::min(room / stage_bytes, steps), 2, 16);
  const int sums_bytes =
      round_up(plan.tile_tokens, 64) * two_four::transposed_row_bytes(plan.tile_features);
  plan.shared_bytes = std::max(plan.stages * stage_bytes, sums_bytes) + fixed_bytes;
  const double weight_bytes = 1.0 * plan.feature_tiles * cluster * plan.tile_features /
                              blocks::features * along_k.block_bytes;
  plan.pace = static_cast<int>(std::min(weight_bytes / device.bytes_per_clock, 1e6));
  return plan;
}

}  // namespace sievelet

// The tiles and the shared memory of the kernels whose clusters split K.
#pragma once

#include "device/facts.hpp"
#include "plan/product.hpp"

namespace sievelet {

/// A block for each tile of a weight in blocks. A fused gate takes half of a tile's features.
Plan block_tiles(const Layout& layout, int tokens, int fused_gate, int tile_tokens,
                 int tile_features);

/// Blocks that have an SM each. Clusters do not span the groups that SMs come in, and so leave some
/// of them idle.
inline int cluster_slots(const DeviceFacts& device, int cluster) {
  return device.sms * (cluster <= 2 ? 100 : 86) / 100;
}

/// `plan` with a cluster for each tile, and its pipeline.
Plan cluster_plan(const DeviceFacts& device, const Layout& layout, Plan plan, int cluster);

}  // namespace sievelet

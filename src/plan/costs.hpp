// The fitted constants of the cost model, for an H100.
//
// `python -m bench.fit` reads and rewrites this struct, so each member is one positive `double` on
// a line of its own. Times are in clocks of one SM.
#pragma once

#include "plan/planning.hpp"

namespace sievelet {

struct Costs {
  // A K step of 128 tokens and 64 features on Hopper's tensor cores.
  double dense_block = 316;
  double two_four_block = 219;

  // The persistent kernels for those.
  double persistent_start = 1480;
  double pair_start = 1310;
  double l2_feed = 44.2;  ///< bytes for each SM in a clock, when all load at once
  double refill = 1150;   ///< from releasing a stage until it is full again
  double cold_weights = 2.66;
  double box_op = 167;  ///< of the epilogue, on 64 x 64 results
  double box_byte = 122;
  double cooperative_tile = 642;
  double ping_pong_tile = 599;
  double ping_pong_tail = 1.12;  ///< the share of the last epilogue that nothing hides

  // The kernels whose clusters split K.
  double dense_least_step = 194;
  double two_four_least_step = 256;
  double cluster_sm_feed = 76.5;
  double cluster_l2_feed = 39;
  double cluster_gaps = 1.25;  ///< between blocks that follow one another
  double cluster_chunk = 1370;
  double cluster_chunk_op = 83;
  double exchange_block = 264;
  double exchange_sum = 0.239;
  double cluster_early_start = 796;
  double cluster_late_start = 1070;

  // A pass that copies or transposes x for a sparse kernel.
  double pass_start = 3300;
  double pass_traffic = 2;  ///< bytes moved for each byte of x

  // Adding up a sparse tile across a cluster that splits K.
  double split_per_block = 600;
  double split_per_token = 15;

  // The shared-memory gather on Hopper.
  double bands_start = 800;
  double bands_step = 40;         ///< beside the work on its tokens
  double bands_byte_step = 110;   ///< likewise, for 8-bit types
  double bands_mma = 3.4;         ///< for each token of a step
  double bands_gather = 80;       ///< likewise, for strips of one row
  double bands_finish = 26;       ///< for each token of a tile
  double bands_byte_finish = 42;  ///< likewise, with scales
  double transposing_start = 1200;
  double transposing_rate = 44;  ///< bytes for each clock that it takes from the products

  // The L2 gather.
  double gather_step = 330;  ///< the least that a stage takes
  double gather_finish = 1350;
  double gather_finish_per_token = 7;
};

/// The candidates as other constants would price them.
std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size, const Costs& costs);

}  // namespace sievelet

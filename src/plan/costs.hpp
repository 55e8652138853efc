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

  // What the sparse kernels share. A pass copies or transposes x.
  double pass_start = 4310;
  /// Bytes that a pass moves for each byte of x.
  double pass_traffic = 1.91;
  /// What loading x costs where its rows straddle sectors, as a factor.
  double straddling = 1.95;
  /// For each result, where the rows of the result start anywhere.
  double ragged_store = 0.0561;
  // Adding up a tile across a cluster that splits K.
  double split_per_block = 527;
  double split_per_token = 13.7;
  double split_int8 = 1860;
  /// Bytes that the L2 gives one SM in a clock, while the others are idle.
  double lone_feed = 62.2;

  // The shared-memory gather. A step takes its overhead, and for each token either `bands_mma` or
  // `bands_gather` over the strip's height.
  double bands_start = 872;
  double bands_step = 41.8;
  double bands_int8_step = 100;
  double bands_mma = 3.8;
  double bands_gather = 83.6;
  /// Bytes in a clock for each SM, while all load.
  double bands_feed = 41.7;
  // The epilogue, for each token of a tile.
  double bands_finish = 27.1;
  double bands_int8_finish = 55;
  double transposing_start = 1190;
  /// Bytes of x for each clock that transposing them takes from the products.
  double transposing_rate = 60.9;

  // The L2 gather. A stage takes at least `gather_stage`.
  double gather_start = 281;
  double gather_stage = 233;
  /// For each 64 features.
  double gather_int8_stage = 834;
  double gather_feed = 30.2;
  /// The epilogue, for each token of a tile.
  double gather_finish = 10;
  double gather_int8_finish = 12.9;

  // The band kernels without a pipeline. An SM issues all of its blocks' steps, and each warp waits
  // for its own. Both grow with the gathers of a step.
  double direct_issue = 26.8;
  double direct_issue_per_gather = 24;
  double direct_block = 509;
  double direct_wait = 609;
  double direct_wait_per_gather = 1480;
  /// For each token of a gather from token-major x.
  double direct_scatter = 9.51;
  double small_issue = 48.3;
  double small_wait = 2000;
  double small_wave = 2690;
  /// For each block, where the rows of the result start anywhere.
  double small_ragged = 2590;
  /// Where the blocks leave no room for the next kernel's.
  double small_crowding = 1290;
};

/// The candidates as other constants would price them.
std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size, const Costs& costs);

}  // namespace sievelet

// The fitted constants of the cost model, for an H100.
//
// `python -m bench.fit` reads and rewrites this struct, so each member is one positive `double` on
// a line of its own. Times are in clocks of one SM.
#pragma once

#include "plan/planning.hpp"

namespace sievelet {

struct Costs {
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

// Choosing a kernel and its tiling for a convolution.
#pragma once

#include "plan/images.hpp"
#include "plan/planning.hpp"

namespace sievelet {

/// Whether the convolution is the dense product of x's pixels as they lie.
bool is_plain_product(const Convolution& conv);

/// Every plan that can run it. On Hopper `Plan::stage_depth` is the taps that share a slab. A
/// kernel that has a launcher is one of the dense product's.
std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size, const Convolution& conv);

/// The candidate that is predicted to be fastest, or the one that `force_candidate` names.
Plan plan_convolution(const DeviceFacts& device, const Layout& layout, const ProductSize& size,
                      const Convolution& conv);

/// What `force_candidate` was last given on this thread.
int forced_candidate();

/// The time of a pass that moves this many bytes.
double pass_microseconds(const DeviceFacts& device, double bytes);

}  // namespace sievelet

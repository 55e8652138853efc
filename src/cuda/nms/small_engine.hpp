#pragma once

#include "plan/nms.hpp"

namespace sievelet::cuda {

/// For a plan that `is_small`.
void suppress_in_cluster(const Context& context, const NmsJob& job, const NmsPlan& plan);

}  // namespace sievelet::cuda

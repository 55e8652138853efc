// A graph's row kernels: a norm or an activation, with the sum before it and the quantizing after.
#pragma once

#include "graph/schedule.hpp"
#include "ops/rowwise.hpp"

namespace sievelet::graph {

/// Joins kernels into row kernels, once the epilogues have taken all that they can.
void fuse_rows(Definition& definition, std::span<const ValueId> outputs,
               std::vector<Kernel>& kernels);

/// Sets the shapes of what a row kernel quantizes for products. `views` has each value's.
void settle_temporaries(const Rows& rows, std::span<View> views);

RowwiseCall row_call(const Definition& definition, const Kernel& kernel,
                     std::span<const View> views);

}  // namespace sievelet::graph

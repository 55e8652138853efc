// What the packers would make of a weight that does not exist yet, so that its time can be planned.
#pragma once

#include "plan/layout.hpp"

namespace sievelet::packing {

/// As much of the layout as the planner reads, for strips of `vector` rows that all keep `density`
/// of their columns. `vector` is 0 for a dense weight.
Layout typical_layout(Architecture architecture, DType dtype, int32_t features, int32_t depth,
                      int vector, double density);

}  // namespace sievelet::packing

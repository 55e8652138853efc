#pragma once

#include <cuda.h>

#include "plan/product.hpp"

namespace sievelet::cuda {

/// Tells the TMA unit how to cut matrices into swizzled boxes, whose rows have 32, 64 or 128
/// bytes.
CUtensorMap tile_map(const Activations& x, int box_rows, int box_row_bytes = 128);

}  // namespace sievelet::cuda

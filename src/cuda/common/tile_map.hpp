#pragma once

#include <cuda.h>

#include "plan/product.hpp"

namespace sievelet::cuda {

/// Tells the copy engine how to cut `x` into swizzled boxes of `box_rows` rows of 128 bytes.
CUtensorMap tile_map(const Activations& x, int box_rows);

}  // namespace sievelet::cuda

#pragma once

#include <cuda.h>

#include "plan/slabs.hpp"

namespace sievelet::cuda {

/// Tells the TMA how to load a convolution's input as swizzled slabs.
CUtensorMap im2col_map(const Convolution& conv, const Slabs& slabs);

}  // namespace sievelet::cuda

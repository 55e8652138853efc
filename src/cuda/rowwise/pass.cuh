#pragma once

#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// The product after a pass starts only once the one before it has left, or its blocks would crowd
/// onto whichever SMs happened to be free.
SIEVELET_DEVICE void begin_pass() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace sievelet::cuda

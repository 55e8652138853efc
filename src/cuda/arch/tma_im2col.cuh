// The TMA's im2col mode, which walks the positions of a window across image rows and images.
#pragma once

#include "cuda/arch/tma.cuh"

namespace sievelet::cuda {

/// Loads some channels of the pixels of an `im2col_map`, from one position on. Each pixel is read
/// `right` and `down` of its position, and what lies outside the image reads as zero.
SIEVELET_DEVICE void load_pixels(uint32_t to, const CUtensorMap& map, int channel, int column,
                                 int row, int image, int right, int down, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(channel), "r"(column), "r"(row), "r"(image), "r"(done.address),
      "h"(uint16_t(right)), "h"(uint16_t(down))
      : "memory");
}

}  // namespace sievelet::cuda

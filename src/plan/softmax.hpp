// Softmax along one axis, on either back end.
#pragma once

#include "core/grid.hpp"

namespace sievelet {

struct Softmax {
  /// One of the two arrays, as rows along the axis.
  struct Rows {
    void* data = nullptr;
    Axes starts = {};
    int64_t stride = 0;
  };
  Rows x;
  Rows y;
  DType dtype;
  int64_t length;
};

/// `exp(x - largest)`. As in PyTorch, a row with a NaN, with +inf, or of -inf alone gives NaNs.
SIEVELET_INLINE float softmax_term(float x, float largest) {
  return power_of_two((x - largest) * 1.44269504F);
}

}  // namespace sievelet

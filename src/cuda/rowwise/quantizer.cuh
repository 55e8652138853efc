// One token's symmetric int8 grid, for the passes that find it and apply it.
#pragma once

#include "core/grid.hpp"
#include "cuda/common/pieces.cuh"

namespace sievelet::cuda {

/// A magnitude as bits, which order as it does, with NaN on top.
SIEVELET_DEVICE uint32_t as_reach(float magnitude) { return word(magnitude) & 0x7FFFFFFF; }

class Quantizer {
 public:
  SIEVELET_DEVICE explicit Quantizer(uint32_t reach)
      : scale(grid_for({0, bits_as<float>(reach)}, DType::int8, true).scale),
        reciprocal_(1 / scale) {}

  /// Leaves the piece's bytes in its first two words.
  SIEVELET_DEVICE void apply(Piece& values) const {
    if (has_safe_reciprocal(scale)) {
#pragma unroll
      for (float& value : values) value = exact_quotient(value, scale, reciprocal_);
    } else {
#pragma unroll
      for (float& value : values) value = round_to_grid(value / scale);
    }
    encode<DType::int8>(values);
  }

  const float scale;

 private:
  const float reciprocal_;
};

}  // namespace sievelet::cuda

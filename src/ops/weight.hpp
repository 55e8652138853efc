#pragma once

#include "plan/planning.hpp"
#include "sievelet/weight.hpp"
#include "weights/filter.hpp"
#include "weights/image.hpp"

namespace sievelet {

struct Weight::Packed {
  Layout layout;
  Device device;
  const uint8_t* data = nullptr;
  Array owned = {};  ///< empty where the caller owns the buffer

  DType dtype = DType::float32;  ///< as it was given
  int32_t rows = 0;
  Pattern pattern = Pattern::dense;  ///< as it was asked for; the layout may be a denser one's
  int vector = dense_vector;
  double density = 1;
  bool has_gate = false;
  int rotation = 0;  ///< as in `Quantized`; only a dense weight has one
  /// Of a convolution's weight, whose `layout.depth` is then its `FilterOrder`'s.
  Filter filter = {};

  /// Where the gate's rows start in the layout.
  [[nodiscard]] int32_t gate_row() const { return round_up(rows, feature_padding); }

  /// Whether its kernels read x feature-major, and are as fast at writing that.
  [[nodiscard]] bool prefers_feature_major() const {
    return !layout.is_dense() && (device.is_cuda() || layout.type.vector < least_token_major_strip);
  }

  /// Whether the epilogue has zero points to take off. Sparse formats see to their own.
  [[nodiscard]] bool needs_token_sums() const {
    return layout.is_dense() && layout.type.has_zero_points;
  }
};

/// That a buffer from the caller is aligned.
void check_buffer(const void* buffer);

using Allocate = decltype(PackOptions::allocate);

/// Finishes a weight, in a buffer on its device that is from `allocate` if there is one.
Weight upload(Weight::Packed packed, weights::Image image, const Allocate& allocate);

}  // namespace sievelet

#pragma once

#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "plan/product.hpp"

namespace sievelet::cpu {

/// `count` kept vectors of the strip that starts at `feature`, from number `first` on, as float32
/// less their zero points. Those of another type are converted into `room`.
SIEVELET_INLINE const float* read_vectors(const Product& product, int feature, int64_t first,
                                          int count, float* room) {
  const Layout& layout = product.layout;
  const void* values = product.weights + layout.values;
  const int strip = layout.strip;
  if (layout.dtype == DType::float32) return static_cast<const float*>(values) + first * strip;
  read_floats(values, layout.dtype, first * strip, 1, int64_t{count} * strip, room);
  if (!layout.has_zero_points) return room;
  const auto* zero_points = array_at<const int32_t>(product.weights, layout.zero_points) + feature;
  for (int i = 0; i < count * strip; ++i)
    room[i] -= static_cast<float>(zero_points[i & (strip - 1)]);
  return room;
}

}  // namespace sievelet::cpu

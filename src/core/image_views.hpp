#pragma once

#include "core/views.hpp"

namespace sievelet {

/// A view that broadcasts to `[B, C, H, W]`, as one that broadcasts to `[B, H, W, C]`.
inline View by_channel_last(const View& view) {
  View moved(view.data, view.dtype, {}, view.device);
  for (const int axis : {-4, -2, -1, -3}) {
    moved.shape.push_back(axis < -view.shape.rank() ? 1 : view.shape[axis]);
    moved.strides.push_back(broadcast_stride(view, axis));
  }
  return moved;
}

}  // namespace sievelet

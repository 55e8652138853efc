// Checking how a window moves over images, for convolution and pooling.
#pragma once

#include "plan/images.hpp"
#include "sievelet/conv.hpp"

namespace sievelet {

struct Windows {
  Window down;
  Window across;

  /// Throws, and prints the geometry, if it is senseless or gives no output. With `ceil_mode` a
  /// last window may reach past the padding, as long as it starts before that.
  Windows(const Shape& x, HeightWidth size, const ConvGeometry& geometry, bool ceil_mode = false);

  [[nodiscard]] Shape result_shape(int64_t batch, int64_t channels) const {
    return {batch, channels, down.output, across.output};
  }
};

std::string describe(HeightWidth size, const ConvGeometry& geometry);

/// That a shape is `[B, C, H, W]`, within the kernels' limits.
void check_images(std::string_view name, const Shape& shape);

/// An axis of one gets the stride that it would have channels-last.
Images images_of(const View& view);

/// A number, or an array that broadcasts to `[B, C, 1, 1]`, for `parameter_at`.
Source source_of(const Parameter& parameter);

}  // namespace sievelet

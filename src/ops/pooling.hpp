// Pooling, for `Graph` and the PyTorch backend. Arrays are `[B, C, H, W]` with any strides, and
// fastest channels-last. No workspace is needed.
#pragma once

#include "sievelet/conv.hpp"

namespace sievelet {

struct PoolOptions {
  HeightWidth kernel = 1;
  ConvGeometry geometry = {};
  bool ceil_mode = false;
};

Shape max_pool2d_shape(const Shape& x, const PoolOptions& options);

/// `y` has the type of `x`: bytes or floats. Padding is ignored, and a NaN wins.
void max_pool2d(const Context& context, const View& x, const View& y, const PoolOptions& options);

/// The mean of each channel of each image. `x` is floats, or a `Quantized` whose parameters are the
/// same for all pixels. `y` is `[B, C, 1, 1]`: floats, or a `Quantized` with numbers as parameters.
void global_average_pool(const Context& context, const Operand& x, const Operand& y);

}  // namespace sievelet

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "sievelet/context.hpp"
#include "sievelet/epilogue.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// A number for each axis of an image, or one for both.
struct HeightWidth {
  std::int64_t height;
  std::int64_t width;

  HeightWidth(std::int64_t both) : height(both), width(both) {}
  HeightWidth(std::int64_t height, std::int64_t width) : height(height), width(width) {}

  friend bool operator==(const HeightWidth&, const HeightWidth&) = default;
};

/// How a window moves over an image.
struct ConvGeometry {
  HeightWidth stride = 1;
  HeightWidth padding = 0;  ///< above and to the left
  HeightWidth dilation = 1;
  std::optional<HeightWidth> padding_end = {};  ///< below and to the right; by default `padding`
};

/// The optional arguments of `conv2d`.
struct ConvOptions {
  std::optional<View> bias = {};  ///< `[N]`
  Epilogue epilogue = {};         ///< its operands broadcast to `[B, N, OH, OW]`
  ConvGeometry geometry = {};
};

/// A `[B, C, H, W]` view of memory whose axes lie in the order B, H, W, C.
View channels_last(const void* data, DType dtype, const Shape& shape,
                   Device device = Device::cpu());

/// The shape `[B, N, OH, OW]` of a convolution's result.
Shape conv2d_shape(const Shape& x, const Shape& w, const ConvGeometry& geometry = {});

/// `y = epilogue(conv(x, w) + bias)`, from `[B, C, H, W]` to `[B, N, OH, OW]`.
///
/// `w` is packed from an `[N, C, R, S]` `Quantized`; a dense `[N, C]` one counts as 1 x 1. `x` is a
/// `Quantized` with parameters for the whole or for each image, or floats, which are quantized with
/// a scale for each image. Padding stands for a real zero. Both `x` and `y` may have any strides,
/// and are fastest channels-last. The types of `y` are those of `linear`.
void conv2d(const Context& context, const Operand& x, const Weight& w, const View& y,
            const ConvOptions& options = {});

/// Workspace bytes for this call, and for any like it with fewer or smaller images or other
/// strides. No data is read.
std::size_t conv2d_workspace(const Operand& x, const Weight& w, const ConvOptions& options = {});

/// The kernels that the call would launch, and why. No data is read.
std::string explain_conv2d(const Operand& x, const Weight& w, const ConvOptions& options = {});

}  // namespace sievelet

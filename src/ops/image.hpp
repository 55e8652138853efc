// Bringing `[B, C, H, W]` images of any strides to channels-last bytes.
#pragma once

#include "plan/images.hpp"
#include "sievelet/operand.hpp"

namespace sievelet {

/// As `quantize`, and fastest where `q` is channels-last with numbers as its parameters.
void quantize_image(const Context& context, const View& x, const Quantized& q);

/// As `quantize_dynamic`, to symmetric int8. `q.scale` is an array of shape `[B, 1, 1, 1]`.
void quantize_image_dynamic(const Context& context, const View& x, const Quantized& q);
/// For this x and any smaller one.
size_t quantize_image_workspace(const View& x);

/// The pass behind both, and before a convolution.
struct ImagePass {
  View x;
  /// Bytes. With `pads_pixels` they are channels-last and aligned, and a pixel's channels may be
  /// followed by zeros up to a multiple of 16. Only then may it have folded taps.
  View to;
  bool pads_pixels = false;
  Window across = {};
  int32_t fold_pitch = 0;

  /// Both are used to quantize floats. Folding writes the zero point for padding.
  Parameter scale = 1;
  Parameter zero_point = 0;
  /// If not null, each image gets a scale of its own, which is written here `scale_copies` times.
  /// That takes `quantize_image_workspace`. More than one copy takes `pads_pixels`.
  float* scales = nullptr;
  int32_t scale_copies = 1;

  void run(const Context& context) const;
};

}  // namespace sievelet

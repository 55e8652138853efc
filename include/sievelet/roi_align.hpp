#pragma once

#include <span>

#include "sievelet/context.hpp"
#include "sievelet/operand.hpp"

namespace sievelet {

struct FeatureMap {
  /// `[B, C, H, W]` with any strides, and fastest channels-last. Floats, or bytes with one zero
  /// point and a scale that may differ between images and channels.
  Operand features;
  float spatial_scale = 1;  ///< from the boxes' coordinates to this map's
};

struct RoiAlignOptions {
  int sampling_ratio = -1;  ///< samples along each side of a bin; if not positive, one a pixel
  bool aligned = false;     ///< pixels' centres lie at half coordinates
  /// In a pyramid, a box of this side goes to the map whose scale is 2^-`canonical_level`, and each
  /// doubling of the side to the next map.
  double canonical_scale = 224;
  int canonical_level = 4;
};

/// torchvision's RoIAlign over one map, or its MultiScaleRoIAlign over up to 8, the finest first.
///
/// `boxes` is corners `[B, n, 4]`, or `[K, 5]` with each box's image first. `out` is
/// `[B * n or K, C, height, width]` with any strides: floats, or bytes with one scale and zero
/// point. It is one launch, and needs no workspace.
void roi_align(const Context& context, std::span<const FeatureMap> levels, const View& boxes,
               const Operand& out, const RoiAlignOptions& options = {});

}  // namespace sievelet

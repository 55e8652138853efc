#include "ops/packing/typical.hpp"

#include <algorithm>
#include <cmath>

namespace sievelet::packing {

Layout typical_layout(Architecture architecture, DType dtype, int32_t features, int32_t depth,
                      int vector, double density) {
  const double widening = vector > 0 ? std::min(8.0 / vector, 1 / std::max(density, 1e-6)) : 1;
  const auto [format, strip] = choose_format(architecture, dtype, vector, widening);
  Layout layout{
      .format = format, .dtype = dtype, .features = features, .depth = depth, .strip = strip};
  if (vector > 0 && strip > vector) density *= widening;
  const double kept = density * depth;
  layout.bytes = static_cast<size_t>(kept * features * size_of(dtype));
  if (is_dense(format)) return layout;

  int height = strip;
  double steps = kept;
  if (format == Format::gather) steps = kept / gather::slots;
  if (format == Format::bands) {
    height = bands::features;
    // A tile of K that keeps anything takes a whole step.
    steps = std::max<double>(kept * size_of(dtype) * bands::features / bands::step_bytes,
                             layout.depth_tiles());
  }
  layout.longest = static_cast<int64_t>(std::ceil(steps));
  layout.steps = layout.longest * ceil_div(features, height);
  return layout;
}

}  // namespace sievelet::packing

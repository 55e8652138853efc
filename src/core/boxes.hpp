// Box geometry, rounded step by step as the reference implementations round it.
#pragma once

#include "core/numbers.hpp"

namespace sievelet {

template <class Real>
struct Box {
  Real left;
  Real top;
  Real right;
  Real bottom;
  Real area;
};

template <class Real>
SIEVELET_INLINE Real intersection_over_union(const Box<Real>& a, const Box<Real>& b) {
  const auto overlap = [](Real a_low, Real a_high, Real b_low, Real b_high) {
    const Real length = (b_high < a_high ? b_high : a_high) - (a_low < b_low ? b_low : a_low);
    return length > 0 ? length : 0;
  };
  const Real shared =
      overlap(a.left, a.right, b.left, b.right) * overlap(a.top, a.bottom, b.top, b.bottom);
  return shared / (a.area + b.area - shared);
}

/// A cheap stand-in for a box: two boxes can pass the IoU threshold only if their cores touch.
///
/// An IoU above t needs an overlap of t times either box's width, so it outlives shaving t / 2 of
/// the width off both sides of both boxes. At 0.7 a core has a tenth of its box's area.
struct alignas(16) Core {
  float left;
  float top;
  float right;
  float bottom;

  [[nodiscard]] SIEVELET_INLINE bool touches(const Core& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) &
           (other.top <= bottom);
  }

  static SIEVELET_INLINE Core nowhere() {
    const float nan = __builtin_nanf("");
    return {nan, nan, nan, nan};
  }

  /// Rounds each edge outwards.
  static SIEVELET_INLINE Core around(double left, double top, double right, double bottom) {
    const auto outwards = [](double edge, double direction) {
      return static_cast<float>(edge + direction * (__builtin_fabs(edge) * 0x1p-22 + 1e-37));
    };
    return {outwards(left, -1), outwards(top, -1), outwards(right, 1), outwards(bottom, 1)};
  }
};

template <class Real>
SIEVELET_INLINE Core core_of(const Box<Real>& box, double threshold) {
  const double width = double{box.right} - box.left;
  const double height = double{box.bottom} - box.top;
  if (threshold >= 0 && !(width > 0 && height > 0)) return Core::nowhere();
  // The argument holds while rounding errors stay small: with no underflow or overflow, and an
  // area that agrees with the sides.
  const double area = width * height;
  const bool ordinary =
      area > 1e-30 && area < 1e30 && __builtin_fabs(box.area - area) < area / 1000;
  if (threshold < 0 || !ordinary) return {-infinity, -infinity, infinity, infinity};
  const double shave = threshold < 1e-3 ? 0 : 0.49 * (threshold < 1 ? threshold : 1);
  return Core::around(box.left + shave * width, box.top + shave * height, box.right - shave * width,
                      box.bottom - shave * height);
}

}  // namespace sievelet

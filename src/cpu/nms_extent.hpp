// What the tree of the CPU's NMS knows of a candidate.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/nms_steps.hpp"

namespace sievelet::cpu {

/// A candidate's interval along each axis of the tree. One box can suppress another only if their
/// intervals touch along all four.
struct Extent {
  enum Axis : uint8_t { x, y, area, group };

  float low[TreeNode::axes];
  float high[TreeNode::axes];

  template <class Real>
  static SIEVELET_INLINE Extent of(const Candidate<Real>& candidate, double threshold) {
    const Core core = core_of(candidate.box, threshold);
    const auto tag = static_cast<float>(spread_group(candidate.group) >> 16);
    if (std::isinf(core.left)) {
      return {{-infinity, -infinity, 0, tag}, {infinity, infinity, infinity, tag}};
    }
    // An IoU above t needs either area to be above t times the other, give or take rounding.
    const auto most = static_cast<float>(candidate.box.area);
    const auto least = static_cast<float>(0.99 * std::min(threshold, 1.0) * most);
    return {{core.left, core.top, least, tag}, {core.right, core.bottom, most, tag}};
  }

  [[nodiscard]] SIEVELET_INLINE bool is_nowhere() const { return std::isnan(low[x]); }

  /// Grows to hold `other`, unless that is NaN.
  SIEVELET_INLINE void include(const Extent& other) {
    for (int axis = 0; axis < TreeNode::axes; ++axis) {
      low[axis] = std::min(low[axis], other.low[axis]);
      high[axis] = std::max(high[axis], other.high[axis]);
    }
  }

  /// Any order keeps the tree right. This one makes it useful: by group, by size in steps of four
  /// times the side, then along a Z curve through cells of an eighth of that size's least side.
  [[nodiscard]] SIEVELET_INLINE uint64_t order() const {
    const uint32_t size = bits_as<uint32_t>(high[area]) >> 25;  // the exponent's leading bits
    const auto cells_per_unit = bits_as<float>((127 + 64 + 3 - 2 * size) << 23);
    const auto cell = [&](Axis axis) {
      const float position = (low[axis] + high[axis]) / 2 * cells_per_unit;
      // The offset keeps the origin away from the curve's longest jumps.
      return std::abs(position) < 0x1p30F ? static_cast<int32_t>(position) + 0x55555 : 0;
    };
    return static_cast<uint64_t>(low[group]) << 48 | uint64_t{size} << 42 |
           on_even_bits(cell(x)) << 1 | on_even_bits(cell(y));
  }

 private:
  /// The low 21 bits of `number`, with a zero before each.
  static SIEVELET_INLINE uint64_t on_even_bits(uint32_t number) {
    uint64_t bits = number & 0x1FFFFF;
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF;
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF;
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F;
    bits = (bits | bits << 2) & 0x3333333333333333;
    return (bits | bits << 1) & 0x5555555555555555;
  }
};

}  // namespace sievelet::cpu

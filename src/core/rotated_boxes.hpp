// The overlap of rotated boxes. Both back ends run this very arithmetic, and so keep the same
// boxes.
#pragma once

#include <cmath>

#include "core/boxes.hpp"
#include "sievelet/nms.hpp"

namespace sievelet {

/// Stands where the engine's templates take a box's number type.
struct Rotated;

/// The width lies along (cosine, sine).
template <>
struct Box<Rotated> {
  float x;
  float y;
  float width;
  float height;
  float angle;
  float cosine;
  float sine;

  /// In double precision, the two back ends' sines round to the same float.
  static SIEVELET_INLINE Box of(float x, float y, float width, float height, float angle) {
    return {
        x, y, width, height, angle, float(std::cos(double{angle})), float(std::sin(double{angle}))};
  }

  [[nodiscard]] SIEVELET_INLINE float area() const { return width * height; }

  /// Whether it has an area and all of its numbers are finite.
  [[nodiscard]] SIEVELET_INLINE bool is_proper() const {
    return width > 0 && area() > 0 && area() < infinity && x * 0 + y * 0 + sine * 0 == 0;
  }

  /// Any fixed order. It makes a pair's rounding independent of which box is named first.
  [[nodiscard]] SIEVELET_INLINE bool precedes(const Box& other) const {
    return width != other.width     ? width > other.width
           : height != other.height ? height > other.height
           : x != other.x           ? x > other.x
           : y != other.y           ? y > other.y
                                    : angle > other.angle;
  }
};

namespace rotated {

struct Point {
  float x;
  float y;
};

SIEVELET_INLINE float least(float a, float b) { return b < a ? b : a; }
SIEVELET_INLINE float most(float a, float b) { return a < b ? b : a; }
SIEVELET_INLINE float within(float value, float limit) { return least(most(value, -limit), limit); }

/// One box as another sees it, from its own centre and along its own sides.
struct Relative {
  Point centre;
  float cosine;
  float sine;

  SIEVELET_INLINE Relative(const Box<Rotated>& box, const Box<Rotated>& frame)
      : centre{(box.x - frame.x) * frame.cosine + (box.y - frame.y) * frame.sine,
               (box.y - frame.y) * frame.cosine - (box.x - frame.x) * frame.sine},
        cosine(box.cosine * frame.cosine + box.sine * frame.sine),
        sine(box.sine * frame.cosine - box.cosine * frame.sine) {}
};

/// The area that `frame` shares with the bounding box of `box` along `frame`'s sides.
SIEVELET_INLINE float most_shared_area(const Box<Rotated>& box, const Box<Rotated>& frame) {
  const Relative seen(box, frame);
  const auto shared = [&](float centre, float along, float across, float size) {
    const float reach = (along * std::fabs(seen.cosine) + across * std::fabs(seen.sine)) / 2;
    return within(centre + reach, size / 2) - within(centre - reach, size / 2);
  };
  return shared(seen.centre.x, box.width, box.height, frame.width) *
         shared(seen.centre.y, box.height, box.width, frame.height);
}

/// The integral of y dx along an edge, with both clamped to a rectangle round the origin. By
/// Green's theorem, the sum over a polygon's edges is the area that it shares with the rectangle.
/// Unlike clipping, this has no special case where edges or corners coincide.
SIEVELET_INLINE float area_under(Point from, Point to, Point limit) {
  const float start = within(from.x, limit.x);
  const float end = within(to.x, limit.x);
  if (start == end) return 0;
  const auto y_at = [&](float x) {
    return from.y + (x - from.x) / (to.x - from.x) * (to.y - from.y);
  };
  const float low = least(y_at(start), y_at(end));
  const float high = most(y_at(start), y_at(end));
  const float bottom = within(low, limit.y);
  const float top = within(high, limit.y);
  if (bottom == top) return (end - start) * top;
  const float inside = (top - bottom) * (top + bottom) / 2;
  const float outside = ((high - top) - (bottom - low)) * limit.y;
  return (end - start) * ((inside + outside) / (high - low));
}

SIEVELET_INLINE bool polygon_iou_exceeds(const Box<Rotated>& a, const Box<Rotated>& b,
                                         float threshold) {
  const auto exceeds = [&](float shared) {
    return shared / (a.area() + b.area() - shared) > threshold;
  };
  // This bound is 0 just when a side of one box separates the two.
  const float bound =
      least(least(most_shared_area(a, b), most_shared_area(b, a)), least(a.area(), b.area()));
  if (!exceeds(bound)) return false;
  const Relative seen(b, a);
  const Point along{seen.cosine * b.width / 2, seen.sine * b.width / 2};
  const Point across{-seen.sine * b.height / 2, seen.cosine * b.height / 2};
  const auto corner = [&](float i, float j) {
    return Point{seen.centre.x + (i * along.x + j * across.x),
                 seen.centre.y + (i * along.y + j * across.y)};
  };
  const Point limit{a.width / 2, a.height / 2};
  const float shared = area_under(corner(-1, -1), corner(-1, 1), limit) +
                       area_under(corner(-1, 1), corner(1, 1), limit) +
                       area_under(corner(1, 1), corner(1, -1), limit) +
                       area_under(corner(1, -1), corner(-1, -1), limit);
  return exceeds(least(shared, bound));
}

/// ProbIoU gives each box the Gaussian of its own mean and covariance, and is 1 - sqrt(1 - exp(-d))
/// for their Bhattacharyya distance d. This is the d below which it exceeds `threshold`.
inline double distance_for_probiou(double threshold) {
  return threshold >= 1 ? 0 : threshold <= 0 ? infinity : -std::log(threshold * (2 - threshold));
}

/// d is m / 4 + ln(det(A + B) / (4 sqrt(det A det B))) / 2, where m is the centres' squared
/// Mahalanobis distance under A + B. Every sum here has only positive terms, so thin boxes lose no
/// precision. Lengths are in a unit that keeps their fourth powers in range.
SIEVELET_INLINE bool bhattacharyya_is_below(const Box<Rotated>& a, const Box<Rotated>& b,
                                            float limit) {
  const float unit = 1 / most(a.width, a.height);
  const auto square = [unit](float length) { return (length * unit) * (length * unit); };
  const Relative b_seen(b, a);
  const Relative a_seen(a, b);
  // Twelve times the variances.
  const Point p{square(a.width), square(a.height)};
  const Point q{square(b.width), square(b.height)};
  const float determinant = p.x * p.y + q.x * q.y +
                            (p.x * q.y + p.y * q.x) * b_seen.cosine * b_seen.cosine +
                            (p.x * q.x + p.y * q.y) * b_seen.sine * b_seen.sine;
  const float spread = p.y * square(b_seen.centre.x) + p.x * square(b_seen.centre.y) +
                       q.y * square(a_seen.centre.x) + q.x * square(a_seen.centre.y);
  const float by_position = 3 * spread / determinant;
  if (!(by_position < limit)) return false;
  const float ratio = determinant / (4 * (a.area() * unit * unit) * (b.area() * unit * unit));
  return by_position + std::log(double{most(ratio, 1)}) / 2 < limit;
}

}  // namespace rotated

/// When one rotated box suppresses another.
struct RotatedTest {
  Overlap overlap = Overlap::polygon;
  float threshold = 0;
  float most_distance = 0;  ///< `distance_for_probiou` of the threshold

  [[nodiscard]] SIEVELET_INLINE bool passes(const Box<Rotated>& a, const Box<Rotated>& b) const {
    if (!a.is_proper() || !b.is_proper()) return false;
    if (threshold < 0) return true;
    const bool in_order = a.precedes(b);
    const Box<Rotated> first = in_order ? a : b;
    const Box<Rotated> second = in_order ? b : a;
    return overlap == Overlap::polygon
               ? rotated::polygon_iou_exceeds(first, second, threshold)
               : rotated::bhattacharyya_is_below(first, second, most_distance);
  }

  /// A polygon's core is its bounding box, shaved as an upright box's is. A strip at its edge holds
  /// no more than its share of the area, but only up to the middle. For ProbIoU, m is at least
  /// dx^2 / (the sum of the variances along x), which bounds the distance between the centres.
  [[nodiscard]] SIEVELET_INLINE Core core_of(const Box<Rotated>& box) const {
    if (!box.is_proper()) return Core::nowhere();
    const auto reach = [&](float along, float across) {
      const double u = double{along} * std::fabs(box.cosine);
      const double v = double{across} * std::fabs(box.sine);
      if (threshold < 0) return double{infinity};
      if (overlap == Overlap::polygon)
        return (u + v) * (0.5 - 0.49 * rotated::least(threshold, 0.5F));
      return 1.01 * std::sqrt(most_distance * (u * u + v * v) / 3);
    };
    const double x = reach(box.width, box.height);
    const double y = reach(box.height, box.width);
    return Core::around(box.x - x, box.y - y, box.x + x, box.y + y);
  }
};

}  // namespace sievelet

// Broadcasting and other rearrangements of views. None of them touches the data.
#pragma once

#include <optional>

#include "core/numbers.hpp"
#include "sievelet/view.hpp"

namespace sievelet {

Shape row_major_strides(const Shape& shape);

/// The first `count` axes; a negative count leaves out that many at the end.
Shape leading(const Shape& shape, int count);
Shape appended(Shape shape, std::initializer_list<int64_t> extents);
Shape transposed(Shape shape);

/// numpy's rule; empty where the shapes do not go together.
std::optional<Shape> broadcast(const Shape& a, const Shape& b);

/// The stride along a negative `axis` of any shape that `view` broadcasts to: 0 where it repeats.
inline int64_t broadcast_stride(const View& view, int axis) {
  return axis < -view.shape.rank() || view.shape[axis] == 1 ? 0 : view.strides[axis];
}

/// `view`, which must broadcast to `shape`, with those strides.
View broadcast_to(const View& view, const Shape& shape);

/// `view` with a new axis of extent 1 in front of `axis`, which may equal the rank.
View with_new_axis(const View& view, int axis);

/// The one stride that walks axes `begin` up to `end` in order, if there is one.
std::optional<int64_t> merged_stride(const View& view, int begin, int end);

/// The bytes that a view reaches, relative to its `data`.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;
};
Reach reach_of(const View& view);

/// The offset of element `index`, counted in row-major order.
int64_t offset_of(const View& view, int64_t index);

}  // namespace sievelet

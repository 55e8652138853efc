#include "core/views.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/errors.hpp"

namespace sievelet {
namespace {

int checked_axis(const Shape& shape, int axis) {
  if (axis < -shape.rank() || axis >= shape.rank()) {
    fail("axis is ", axis, ", which shape ", shape, " does not have");
  }
  return axis < 0 ? axis + shape.rank() : axis;
}

[[gnu::cold]] int64_t refuse_unless_empty(const Shape& shape) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  if (std::ranges::min(shape) < 0) fail("shape ", shape, " has a negative extent");
  fail("shape ", shape, " has more than 2^56 elements, which is the limit");
}

}  // namespace

void Shape::refuse_rank() {
  fail("an array has more than ", max_rank, " axes, which is the limit");
}

int64_t Shape::elements() const {
  // A call counts dozens of shapes, so the usual way through has no branches.
  int64_t product = 1;
  bool suspect = false;
  for (const int64_t extent : *this) {
    suspect |= __builtin_mul_overflow(product, extent, &product) || extent < 0;
  }
  if (suspect || product > int64_t{1} << 56) return refuse_unless_empty(*this);
  return product;
}

View::View(const void* data, DType dtype, const Shape& shape, Device device)
    : View(data, dtype, shape, row_major_strides(shape), device) {}

View::View(const void* data, DType dtype, const Shape& shape, const Shape& strides, Device device)
    : data(const_cast<void*>(data)), dtype(dtype), shape(shape), strides(strides), device(device) {
  if (strides.rank() != shape.rank()) {
    fail("strides are ", strides, "; expected one for each axis of ", shape);
  }
}

View View::slice(int axis, int64_t begin, int64_t end) const {
  axis = checked_axis(shape, axis);
  if (begin < 0 || end < begin || end > shape[axis]) {
    fail("the range ", begin, " to ", end, " is outside axis ", axis, " of ", shape);
  }
  View part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr) {
    part.data = static_cast<std::byte*>(data) + begin * strides[axis] * size_of(dtype);
  }
  return part;
}

View View::select(int axis, int64_t index) const {
  axis = checked_axis(shape, axis);
  View part = slice(axis, index, index + 1);
  part.shape = part.strides = {};
  for (int kept = 0; kept < shape.rank(); ++kept) {
    if (kept == axis) continue;
    part.shape.push_back(shape[kept]);
    part.strides.push_back(strides[kept]);
  }
  return part;
}

View View::transposed() const {
  checked_axis(shape, -2);
  return {data, dtype, sievelet::transposed(shape), sievelet::transposed(strides), device};
}

Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  uint64_t stride = 1;  // may wrap for a shape that `elements` refuses
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
  return strides;
}

Shape leading(const Shape& shape, int count) {
  Shape front;
  const int end = count < 0 ? shape.rank() + count : count;
  for (int axis = 0; axis < end; ++axis) front.push_back(shape[axis]);
  return front;
}

Shape appended(Shape shape, std::initializer_list<int64_t> extents) {
  for (const int64_t extent : extents) shape.push_back(extent);
  return shape;
}

Shape transposed(Shape shape) {
  std::swap(shape[-1], shape[-2]);
  return shape;
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    if (a[axis] != b[axis] && a[axis] != 1 && b[axis] != 1) return std::nullopt;
    result[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return result;
}

View broadcast_to(const View& view, const Shape& shape) {
  View wide(view.data, view.dtype, shape, shape, view.device);
  for (int axis = -shape.rank(); axis < 0; ++axis)
    wide.strides[axis] = broadcast_stride(view, axis);
  return wide;
}

View with_new_axis(const View& view, int axis) {
  View taller(view.data, view.dtype, appended(leading(view.shape, axis), {1}),
              appended(leading(view.strides, axis), {0}), view.device);
  for (int later = axis; later < view.shape.rank(); ++later) {
    taller.shape.push_back(view.shape[later]);
    taller.strides.push_back(view.strides[later]);
  }
  return taller;
}

std::optional<int64_t> merged_stride(const View& view, int begin, int end) {
  int64_t stride = 0;
  int64_t extent = 1;
  for (int axis = end - 1; axis >= begin; --axis) {
    if (view.shape[axis] == 1) continue;
    if (extent == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * extent) return std::nullopt;
    extent *= view.shape[axis];
  }
  return stride;
}

Reach reach_of(const View& view) {
  if (view.shape.elements() == 0) return {};
  Reach reach{0, size_of(view.dtype)};
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    const int64_t span = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (span < 0 ? reach.begin : reach.end) += span;
  }
  return reach;
}

int64_t offset_of(const View& view, int64_t index) {
  int64_t offset = 0;
  for (int axis = view.shape.rank() - 1; axis >= 0; --axis) {
    offset += index % view.shape[axis] * view.strides[axis];
    index /= view.shape[axis];
  }
  return offset;
}

}  // namespace sievelet

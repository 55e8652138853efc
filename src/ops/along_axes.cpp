#include "ops/along_axes.hpp"

#include "core/errors.hpp"

namespace sievelet {
namespace {

/// As a Python tuple.
std::string spelled(std::span<const int64_t> axes) {
  std::string text;
  for (const int64_t axis : axes) text += join(text.empty() ? "(" : ", ", axis);
  return text + (axes.size() == 1 ? ",)" : ")");
}

}  // namespace

Shape extents_along(const Shape& shape, std::span<const int64_t> axes) {
  Shape extents;
  for (const int64_t axis : axes) {
    if (axis < -shape.rank() || axis >= shape.rank()) {
      fail("axis is ", axis, "; expected an axis of shape ", shape);
    }
    extents.push_back(shape[static_cast<int>(axis)]);
  }
  return extents;
}

Parameter along_axes(const char* name, const Parameter& given, const Shape& shape,
                     std::span<const int64_t> axes) {
  if (!given.array) return given;
  const View& array = *given.array;
  if (array.shape.elements() == 1) return View(array.data, array.dtype, {}, array.device);
  View spread(array.data, array.dtype, shape, array.device);
  for (int axis = 0; axis < shape.rank(); ++axis) spread.shape[axis] = 1;
  // Axes of one may be there or not, so that `keepdims` results fit too.
  const Shape expected = extents_along(shape, axes);
  int next = 0;
  const auto skip_ones = [&] {
    while (next < array.shape.rank() && array.shape[next] == 1) ++next;
  };
  bool fits = true;
  for (const int64_t item : axes) {
    const auto axis = static_cast<int>(item);
    spread.shape[axis] = shape[axis];
    if (shape[axis] == 1) continue;
    skip_ones();
    fits = fits && next < array.shape.rank() && array.shape[next] == shape[axis];
    if (fits) spread.strides[axis] = array.strides[next++];
  }
  skip_ones();
  if (!fits || next != array.shape.rank()) {
    fail(name, " has shape ", array.shape, "; expected ", expected, " for values of shape ", shape,
         axes.empty() ? " and no axis" : " along axis " + spelled(axes));
  }
  return spread;
}

}  // namespace sievelet

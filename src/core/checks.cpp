#include "core/checks.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "core/views.hpp"

namespace sievelet {
namespace {

std::string listed(DTypes dtypes) {
  std::string text;
  for (const DType* dtype = dtypes.begin(); dtype != dtypes.end(); ++dtype) {
    if (dtype != dtypes.begin()) text += dtype + 1 == dtypes.end() ? " or " : ", ";
    text += name_of(*dtype);
  }
  return text;
}

bool is_among(DType dtype, DTypes allowed) {
  return std::ranges::find(allowed, dtype) != allowed.end();
}

/// Views whose spans overlap may still be different columns of one wider array. They are if, with
/// some stride as the period, each stays within a stretch that the other does not touch.
bool interleave(const View& a, const View& b, int64_t period) {
  const auto stretch = [period](View view) {
    for (int axis = 0; axis < view.shape.rank(); ++axis) {
      if (view.strides[axis] * size_of(view.dtype) % period == 0) view.strides[axis] = 0;
    }
    const Reach reach = reach_of(view);
    const auto start = reinterpret_cast<std::intptr_t>(view.data);
    return Reach{start + reach.begin, start + reach.end};
  };
  const Reach first = stretch(a);
  const Reach second = stretch(b);
  const int64_t gap = ((second.begin - first.begin) % period + period) % period;
  return gap >= first.end - first.begin && gap + second.end - second.begin <= period;
}

}  // namespace

void check_dtype(std::string_view name, DType dtype, DTypes allowed) {
  if (!is_among(dtype, allowed)) fail_type(name, " is ", dtype, "; expected ", listed(allowed));
}

void check_shape(std::string_view name, const Shape& shape, const Shape& expected) {
  if (shape != expected) fail(name, " has shape ", shape, "; expected ", expected);
}

void check_broadcasts_to(std::string_view name, const Shape& shape, const Shape& target) {
  if (broadcast(shape, target) != target) {
    fail(name, " has shape ", shape, "; expected one that broadcasts to ", target);
  }
}

void check_extents(std::string_view name, const Shape& shape) {
  const int64_t elements = shape.elements();
  if (elements <= max_extent) return;
  if (shape[-1] > max_extent || elements / shape[-1] > max_extent) {
    fail(name, " has shape ", shape, "; the last axis, and the others together, are limited to ",
         max_extent);
  }
}

void check_array(std::string_view name, const View& view, DTypes allowed, Device device) {
  check_dtype(name, view.dtype, allowed);
  if (view.device != device) fail(name, " is on ", view.device, "; expected it on ", device);
  if (view.shape.elements() > 0 &&
      (reinterpret_cast<std::uintptr_t>(view.data) & (size_of(view.dtype) - 1)) != 0) {
    fail(name, " starts in the middle of a ", view.dtype, "; expected an address that is a ",
         "multiple of ", size_of(view.dtype));
  }
}

void check_output(std::string_view name, const View& view, DTypes allowed, Device device,
                  const Shape& shape) {
  check_array(name, view, allowed, device);
  check_shape(name, view.shape, shape);
  if (shape.elements() == 0) return;
  if (view.data == nullptr) fail(name, " has a null pointer; expected memory for ", shape);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] > 1 && view.strides[axis] == 0) {
      fail(name, " has strides ", view.strides, "; expected an array whose elements are distinct");
    }
  }
}

void check_apart(std::string_view input_name, const View& input, const View& output,
                 bool in_place) {
  const Reach read = reach_of(input);
  const Reach written = reach_of(output);
  const auto distance =
      reinterpret_cast<std::intptr_t>(input.data) - reinterpret_cast<std::intptr_t>(output.data);
  if (read.end == 0 || written.end == 0) return;
  if (distance + read.end <= written.begin || written.end <= distance + read.begin) return;
  if (in_place && distance == 0 && size_of(input.dtype) == size_of(output.dtype) &&
      broadcast_to(input, output.shape).strides == broadcast_to(output, output.shape).strides) {
    return;
  }
  for (const int64_t stride : output.strides) {
    if (stride != 0 && interleave(input, output, std::abs(stride) * size_of(output.dtype))) return;
  }
  fail("out overlaps ", input_name, "; expected separate memory",
       in_place ? ", or the very same elements" : "");
}

void check_grid(std::string_view name, const Parameter& scale, const Parameter& zero_point,
                DType dtype, Device device) {
  // Names are only put together on the way to an error.
  const auto check = [&](const char* part, const View& array, DTypes allowed) {
    if (array.device != device || !is_among(array.dtype, allowed)) {
      check_array(join("the ", part, " of ", name), array, allowed, device);
    }
    check_array(part, array, allowed, device);
  };
  if (scale.array) {
    check("scale", *scale.array, {DType::float32});
  } else if (const auto number = static_cast<float>(scale.number);
             !std::isfinite(number) || number <= 0) {
    fail("the scale of ", name, " is ", scale.number, "; expected a positive, finite float32");
  }
  if (zero_point.array) {
    check("zero_point", *zero_point.array, {dtype, DType::int32});
  } else if (zero_point.number != std::floor(zero_point.number) ||
             zero_point.number < lowest_of(dtype) || zero_point.number > highest_of(dtype)) {
    fail("the zero_point of ", name, " is ", zero_point.number, "; expected a whole number from ",
         lowest_of(dtype), " to ", highest_of(dtype), " for ", dtype);
  }
}

void check_operand(std::string_view name, const Operand& operand, DTypes allowed, Device device) {
  const View& values = array_of(name, operand);
  check_array(name, values, allowed, device);
  const auto is = [](const Parameter& parameter, double number) {
    return !parameter.array && parameter.number == number;
  };
  if (is(operand.scale, 1) && is(operand.zero_point, 0)) return;
  check_dtype(name, values.dtype, byte_types);
  check_grid(name, operand.scale, operand.zero_point, values.dtype, device);
  for (const Parameter* parameter : {&operand.scale, &operand.zero_point}) {
    if (parameter->array && broadcast(parameter->array->shape, values.shape) != values.shape) {
      check_broadcasts_to(join("the scale or zero_point of ", name), parameter->array->shape,
                          values.shape);
    }
  }
}

const View& array_of(std::string_view name, const Operand& operand) {
  if (!operand.values.array) fail_type(name, " is a number; expected an array");
  return *operand.values.array;
}

void check_vector(int vector) {
  if (vector < 1 || vector > 128 || !std::has_single_bit(static_cast<unsigned>(vector))) {
    fail("vector is ", vector, "; expected a power of two from 1 to 128");
  }
}

}  // namespace sievelet

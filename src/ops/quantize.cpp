#include "sievelet/quantize.hpp"

#include "core/checks.hpp"
#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/active_backend.hpp"

namespace sievelet {
namespace {

void check_quantizing(Device device, const View& x, const Quantized& q) {
  check_array("x", x, float_types, device);
  check_output("the result", q.values, byte_types, device, x.shape);
  check_operand("the result", q, byte_types, device);
  check_apart("x", x, q.values, false);
}

GridSearch search_for(const View& x, const Quantized& q) {
  if (!q.scale.array) fail("the scale of the result is a number; expected an array to write to");
  const View& scales = *q.scale.array;
  check_broadcasts_to("the scale of the result", scales.shape, x.shape);
  GridSearch search{.x = x.data,
                    .x_dtype = x.dtype,
                    .dtype = q.values.dtype,
                    .scales = static_cast<float*>(scales.data)};
  if (q.zero_point.array) {
    check_shape("the zero_point of the result", q.zero_point.array->shape, scales.shape);
    search.zero_points = q.zero_point.array->data;
    search.zero_point_dtype = q.zero_point.array->dtype;
  } else if (const int middle = lowest_of(search.dtype) + 128; q.zero_point.number != middle) {
    fail("the zero_point of the result is ", q.zero_point.number, "; expected ", middle,
         " for symmetric ", search.dtype, ", or an array to write to");
  }
  for (int axis = -x.shape.rank(); axis < 0; ++axis) {
    if (axis < -scales.shape.rank() || scales.shape[axis] == 1) {
      search.members.append(x.shape[axis], x.strides[axis]);
      continue;
    }
    search.groups.append(x.shape[axis], x.strides[axis]);
    search.scale_axes.append(x.shape[axis], scales.strides[axis]);
    if (q.zero_point.array) {
      search.zero_point_axes.append(x.shape[axis], q.zero_point.array->strides[axis]);
    }
  }
  return search;
}

Regions regions_for(Device device, const View& x) {
  Regions regions;
  if (device.is_cuda()) regions.reserve(most_ranges(x.shape.elements()), sizeof(Range));
  return regions;
}

}  // namespace

void quantize(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context.device, x, q);
  const ActiveBackend backend(context);
  if (x.shape.elements() == 0) return;
  ProgramBuilder builder(q.values);
  builder.assign(x);
  builder.quantize(q.scale, q.zero_point, q.values.dtype, true);
  backend->elementwise(context, builder.build(), {});
}

void quantize_dynamic(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context.device, x, q);
  check_extents("x", x.shape);
  const GridSearch search = search_for(x, q);
  std::byte* ranges = regions_for(context.device, x).base_in(context.workspace);
  if (search.groups.count == 0) return;
  ActiveBackend(context)->find_grids(context, search, array_at<Range>(ranges, 0));
  quantize(context, x, q);
}

std::size_t quantize_dynamic_workspace(const View& x) {
  return regions_for(x.device, x).workspace_bytes();
}

void dequantize(const Context& context, const Quantized& q, const View& y) {
  check_operand("q", q, byte_types, context.device);
  check_output("the result", y, float_types, context.device, q.values.shape);
  check_apart("q", q.values, y, false);
  const ActiveBackend backend(context);
  if (y.shape.elements() > 0) backend->elementwise(context, copy_program(q, y), {});
}

void convert(const Context& context, const View& x, const View& y) {
  check_array("x", x, float_types, context.device);
  check_output("the result", y, float_types, context.device, x.shape);
  check_apart("x", x, y, true);
  const ActiveBackend backend(context);
  if (y.shape.elements() > 0) backend->elementwise(context, copy_program(x, y), {});
}

}  // namespace sievelet

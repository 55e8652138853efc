#include "sievelet/quantize.hpp"

#include "core/checks.hpp"
#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/active_backend.hpp"
#include "ops/rowwise.hpp"

namespace sievelet {
namespace {

void check_quantizing(Device device, const View& x, const Quantized& q) {
  check_array("x", x, float_types, device);
  check_output("the result", q.values, byte_types, device, x.shape);
  check_operand("the result", q, byte_types, device);
  check_rotation("x", q.rotation, x.shape);
  check_rotated("the result", q);
  check_apart("x", x, q.values, false);
}

/// Whether one pass of the row kernel can find and apply the scales, and is the fastest way.
bool suits_row_kernel(const View& x, const Quantized& q, const GridSearch& search) {
  if (x.shape.rank() == 0 || q.values.dtype != DType::int8 || q.zero_point.array) return false;
  const bool by_row = broadcast_stride(q.scale.array.value(), -1) == 0 &&
                      search.groups.count == leading(x.shape, -1).elements();
  return by_row && (q.rotation != 0 || (fills_row_kernel(x.shape[-1]) && x.strides[-1] == 1));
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

/// The workspace of a search for scales: the rotated floats, and the ranges of parts of groups.
struct SearchRegions : Regions {
  SearchRegions(const View& x, int rotation)
      : floats(reserve(rotation == 0 ? 0 : x.shape.elements(), sizeof(float))),
        ranges(reserve(x.device.is_cuda() ? most_ranges(x.shape.elements()) : 0, sizeof(Range))) {}

  size_t floats;
  size_t ranges;
};

}  // namespace

void quantize(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context.device, x, q);
  const ActiveBackend backend(context);
  if (x.shape.elements() == 0) return;
  if (q.rotation != 0) {
    check_extents("x", x.shape);
    return RowwiseCall{.x = x, .quantized = q}.run(context);
  }
  ProgramBuilder builder(q.values);
  builder.assign(x);
  builder.quantize(q.scale, q.zero_point, q.values.dtype, true);
  backend->elementwise(context, builder.build(), {});
}

void quantize_dynamic(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context.device, x, q);
  check_extents("x", x.shape);
  const GridSearch search = search_for(x, q);
  const SearchRegions regions(x, q.rotation);
  std::byte* workspace = regions.base_in(context.workspace);
  if (search.groups.count == 0) return;
  if (suits_row_kernel(x, q, search)) {
    return RowwiseCall{.x = x, .quantized = q, .is_dynamic = true}.run(context);
  }
  View floats = x;
  if (q.rotation != 0) {
    floats = View(workspace + regions.floats, DType::float32, x.shape, x.device);
    RowwiseCall{.x = x, .quantized = Quantized{.values = floats, .rotation = q.rotation}}.run(
        context);
  }
  ActiveBackend(context)->find_grids(context, search_for(floats, q),
                                     array_at<Range>(workspace, regions.ranges));
  quantize(context, floats, {q.values, q.scale, q.zero_point});
}

std::size_t quantize_dynamic_workspace(const View& x, int rotation) {
  return SearchRegions(x, rotation).workspace_bytes();
}

std::size_t quantize_dynamic_workspace(const View& x) { return quantize_dynamic_workspace(x, 0); }

void dequantize(const Context& context, const Quantized& q, const View& y) {
  check_operand("q", q, byte_types, context.device);
  check_output("the result", y, float_types, context.device, q.values.shape);
  check_rotated("q", q);
  check_apart("q", q.values, y, false);
  if (q.rotation != 0) {
    check_extents("q", y.shape);
    const Quantized rotated_back{y, q.scale, q.zero_point, q.rotation};
    return RowwiseCall{.x = q.values, .quantized = rotated_back}.run(context);
  }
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

#include "graph/passes.hpp"

#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::graph {
namespace {

bool is_channels_last(const View& view) {
  return view.shape.rank() == 4 && view.shape[1] > 1 && view.strides[1] == 1;
}

/// Makes a view that broadcasts to `[B, C, H, W]` one that broadcasts to `[B, H, W, C]`.
void put_channels_last(View& view) {
  if (view.shape.rank() == 0) return;
  while (view.shape.rank() < 4) view = with_new_axis(view, 0);
  for (Shape* axes : {&view.shape, &view.strides}) {
    *axes = {(*axes)[0], (*axes)[2], (*axes)[3], (*axes)[1]};
  }
}

void run_along_last_axis(const Context& context, const Operand& x, const Epilogue& steps,
                         const View& y) {
  ProgramBuilder builder(y);
  builder.assign(x);
  builder.append(steps);
  ActiveBackend(context)->elementwise(context, builder.build(), {});
}

View as_bytes(const View& view) {
  const int size = size_of(view.dtype);
  View bytes(view.data, DType::uint8, appended(view.shape, {size}), view.device);
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    bytes.strides[axis] = view.strides[axis] * size;
  }
  return bytes;
}

}  // namespace

void run_pass(const Context& context, const Operand& x, const Epilogue& steps, const View& y) {
  if (y.shape.elements() == 0) return;
  if (!is_channels_last(y)) return run_along_last_axis(context, x, steps, y);
  Operand from = x;
  Epilogue between = steps;
  View to = y;
  for_each_array(from, put_channels_last);
  for (Epilogue::Step& step : between.steps()) for_each_array(step.operand, put_channels_last);
  put_channels_last(to);
  run_along_last_axis(context, from, between, to);
}

void find_scales_and_quantize(const Context& context, const View& x, Operand q) {
  View from = x;
  if (is_channels_last(q.values.array.value())) {
    put_channels_last(from);
    for_each_array(q, put_channels_last);
  }
  quantize_dynamic(context, from, {q.values.array.value(), q.scale, q.zero_point});
}

void copy(const Context& context, const View& from, const View& to) {
  if (from.dtype == DType::float32 || is_half(from.dtype) || is_byte(from.dtype)) {
    return run_pass(context, from, {}, to);
  }
  run_pass(context, as_bytes(from), {}, as_bytes(to));
}

}  // namespace sievelet::graph

#include "ops/pooling.hpp"

#include "core/checks.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"
#include "ops/windows.hpp"

namespace sievelet {

Shape max_pool2d_shape(const Shape& x, const PoolOptions& options) {
  const Windows windows(x, options.kernel, options.geometry, options.ceil_mode);
  return windows.result_shape(x[0], x[1]);
}

void max_pool2d(const Context& context, const View& x, const View& y, const PoolOptions& options) {
  check_array("x", x, operand_types, context.device);
  const Windows windows(x.shape, options.kernel, options.geometry, options.ceil_mode);
  check_output("out", y, {x.dtype}, context.device, windows.result_shape(x.shape[0], x.shape[1]));
  check_apart("x", x, y, false);
  const ActiveBackend backend(context);
  if (y.shape.elements() == 0) return;
  image_backend(context.device)
      .max_pool(context, {images_of(x), images_of(y), windows.down, windows.across});
}

void global_average_pool(const Context& context, const Operand& x, const Operand& y) {
  check_operand("x", x, operand_types, context.device);
  check_operand("out", y, operand_types, context.device);
  const View& from = array_of("x", x);
  const View& to = array_of("out", y);
  check_images("x", from.shape);
  const Shape shape{from.shape[0], from.shape[1], 1, 1};
  check_output("out", to, operand_types, context.device, shape);
  check_apart("x", from, to, false);
  for (const Parameter* parameter : {&x.scale, &x.zero_point}) {
    if (!parameter->array) continue;
    check_broadcasts_to("the scale or zero_point of x", parameter->array->shape, shape);
  }
  if (y.scale.array || y.zero_point.array) {
    fail("out has an array as its scale or zero_point; expected numbers");
  }
  if (x.rotation != 0 || y.rotation != 0) fail("x or out has a rotation; expected neither to");
  const ActiveBackend backend(context);
  if (shape.elements() == 0) return;
  image_backend(context.device)
      .average_pool(context,
                    {images_of(from), static_cast<int32_t>(from.shape[2]),
                     static_cast<int32_t>(from.shape[3]), source_of(x.scale),
                     source_of(x.zero_point), images_of(to), static_cast<float>(y.scale.number),
                     static_cast<float>(y.zero_point.number)});
}

}  // namespace sievelet

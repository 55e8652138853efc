#include "ops/image.hpp"

#include <algorithm>
#include <array>

#include "core/checks.hpp"
#include "core/image_views.hpp"
#include "core/program_builder.hpp"
#include "core/workspace.hpp"
#include "ops/active_backend.hpp"
#include "ops/windows.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet {
namespace {

/// Whether the GPU's own kernel can do the pass. It writes whole vectors.
bool suits_image_kernel(const ImagePass& pass) {
  if (!pass.x.device.is_cuda() || pass.x.shape.elements() == 0) return pass.pads_pixels;
  if (pass.pads_pixels) return true;
  return !pass.scale.array && !pass.zero_point.array && pass.to.shape[1] % 16 == 0 &&
         images_of(pass.to).is_aligned(16);
}

void run_image_kernel(const Context& context, const ImagePass& pass) {
  const View& x = pass.x;
  const ImageBackend& backend = image_backend(context.device);
  ImageCopy job{
      .from = images_of(x),
      .to = images_of(pass.to),
      .height = static_cast<int32_t>(x.shape[2]),
      .across = pass.fold_pitch != 0 ? pass.across : Window::over(static_cast<int32_t>(x.shape[3])),
      .fold_pitch = pass.fold_pitch,
      .scale = static_cast<float>(pass.scale.number),
      .zero_point = source_of(pass.zero_point),
      .scales = pass.scales,
      .scale_copies = pass.scale_copies};
  if (pass.scales != nullptr) {
    Regions regions;
    regions.reserve(x.shape[0] * ReachSearch::most_parts, sizeof(uint32_t));
    ReachSearch search{job.from, {}, 1, array_at<uint32_t>(regions.base_in(context.workspace), 0)};
    // The order of the search is free, so it follows memory.
    std::array axes{1, 2, 3};
    std::ranges::sort(axes, std::greater(), [&](int axis) { return x.strides[axis]; });
    for (const int axis : axes) search.members.append(x.shape[axis], x.strides[axis]);
    constexpr int64_t least_members = 8192;
    const int64_t filling = ceil_div(int64_t{8} * facts_of(x.device).sms, x.shape[0]);
    search.parts = static_cast<int32_t>(std::clamp<int64_t>(
        std::min(filling, search.members.count / least_members), 1, ReachSearch::most_parts));
    backend.find_reaches(context, search);
    job.reaches = search.reaches;
    job.parts = search.parts;
  }
  backend.copy_images(context, job);
}

/// Elementwise passes go along the last axis, so that should be long and contiguous.
void run_programs(const Context& context, const ImagePass& pass) {
  const bool by_pixel = pass.x.strides[1] == 1 && pass.to.strides[1] == 1;
  const bool joins_rows = by_pixel && !pass.scale.array && !pass.zero_point.array &&
                          merged_stride(by_channel_last(pass.x), 2, 4) &&
                          merged_stride(by_channel_last(pass.to), 2, 4);
  const auto oriented = [&](const View& view) {
    if (!joins_rows) return by_pixel && pass.x.shape[1] >= piece ? by_channel_last(view) : view;
    const View pixels = by_channel_last(view);
    return View(view.data, view.dtype,
                {pixels.shape[0], pixels.shape[1], pixels.shape[2] * pixels.shape[3]},
                {pixels.strides[0], pixels.strides[1], merged_stride(pixels, 2, 4).value_or(1)},
                view.device);
  };
  const auto of = [&](const Parameter& parameter) {
    return parameter.array ? Parameter(oriented(*parameter.array)) : parameter;
  };
  const View from = oriented(pass.x);
  const View to = oriented(pass.to);
  if (pass.scales != nullptr) {
    const View scales(pass.scales, DType::float32, {from.shape[0], 1, 1, 1}, from.device);
    quantize_dynamic(context, from, {to, oriented(scales)});
  } else if (!is_byte(from.dtype)) {
    quantize(context, from, {to, of(pass.scale), of(pass.zero_point)});
  } else if (from.shape.elements() > 0) {
    ActiveBackend(context)->elementwise(context, copy_program(from, to), {});
  }
}

void check_quantizing(const Context& context, const View& x, const Quantized& q) {
  check_array("x", x, float_types, context.device);
  check_images("x", x.shape);
  check_output("out", q.values, byte_types, context.device, x.shape);
  check_operand("out", q, byte_types, context.device);
  check_apart("x", x, q.values, false);
  if (q.rotation != 0) fail("out has rotation ", q.rotation, "; expected none for an image");
}

}  // namespace

void ImagePass::run(const Context& context) const {
  const ActiveBackend backend(context);
  (suits_image_kernel(*this) ? run_image_kernel : run_programs)(context, *this);
}

void quantize_image(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context, x, q);
  ImagePass{.x = x, .to = q.values, .scale = q.scale, .zero_point = q.zero_point}.run(context);
}

void quantize_image_dynamic(const Context& context, const View& x, const Quantized& q) {
  check_quantizing(context, x, q);
  check_dtype("out", q.values.dtype, {DType::int8});
  const auto& scales = q.scale.array;
  if (!scales || scales->shape.elements() != x.shape[0] ||
      (x.shape[0] > 1 && broadcast_stride(*scales, -4) != 1) || q.zero_point.array ||
      q.zero_point.number != 0) {
    fail("out needs room for a dynamic scale; expected a contiguous array of shape ",
         Shape{x.shape[0], 1, 1, 1}, " as its scale, and a zero_point of 0");
  }
  if (x.shape[0] == 0) return;
  ImagePass{.x = x, .to = q.values, .scales = static_cast<float*>(scales->data)}.run(context);
}

size_t quantize_image_workspace(const View& x) {
  if (!x.device.is_cuda()) return 0;
  Regions regions;
  regions.reserve(x.shape[0] * ReachSearch::most_parts, sizeof(uint32_t));
  return std::max(regions.workspace_bytes(), quantize_dynamic_workspace(x));
}

}  // namespace sievelet

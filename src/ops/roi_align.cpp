#include "sievelet/roi_align.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"
#include "plan/roi_align.hpp"

namespace sievelet {
namespace {

constexpr int64_t max_map_side = int64_t{1} << 24;  // positions are float32
constexpr int max_output_side = 4096;
constexpr int max_sampling_ratio = 256;

MapStrides strides_of(const View& view) {
  return {view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

RoiParameter parameter_of(const Parameter& given) {
  if (!given.array) return {.number = static_cast<float>(given.number)};
  return {.dtype = given.array->dtype, .data = given.array->data};
}

RoiParameter single(const char* name, const Parameter& given) {
  if (given.array && given.array->shape.elements() != 1) {
    fail(name, " has shape ", given.array->shape, "; expected one number");
  }
  return parameter_of(given);
}

const View& checked_map(const char* name, const Operand& map, Device device) {
  check_operand(name, map, operand_types, device);
  const View& values = array_of(name, map);
  if (values.shape.rank() != 4) fail(name, " has shape ", values.shape, "; expected 4 axes");
  if (map.rotation != 0) fail(name, " has rotation ", map.rotation, "; expected none");
  return values;
}

RoiLevel level_of(const FeatureMap& map, const View& finest, const View& out) {
  const View& values = checked_map("features", map.features, out.device);
  check_apart("features", values, out, false);
  if (values.dtype != finest.dtype) {
    fail_type("features holds ", finest.dtype, " and ", values.dtype, "; expected one type");
  }
  if (leading(values.shape, 2) != leading(finest.shape, 2)) {
    fail("features holds shapes ", finest.shape, " and ", values.shape,
         "; expected the same images and channels");
  }
  if (std::max(values.shape[2], values.shape[3]) > max_map_side ||
      std::max(values.shape[0], values.shape[1]) > max_extent) {
    fail("features has shape ", values.shape, "; the limit is ", max_map_side, " on a side, and ",
         max_extent, " images or channels");
  }
  if (!(map.spatial_scale > 0 && map.spatial_scale < infinity)) {
    fail("spatial_scale is ", map.spatial_scale, "; expected a positive, finite number");
  }
  const std::optional<View>& scale = map.features.scale.array;
  if (scale && (broadcast_stride(*scale, -1) != 0 || broadcast_stride(*scale, -2) != 0)) {
    fail("the scale of features has shape ", scale->shape,
         "; expected it to differ only between images and channels");
  }
  return {.data = values.data,
          .strides = strides_of(values),
          .height = static_cast<int32_t>(values.shape[2]),
          .width = static_cast<int32_t>(values.shape[3]),
          .spatial_scale = map.spatial_scale,
          .area_limit = 0,
          .scale = parameter_of(map.features.scale),
          .scale_image_stride = scale ? broadcast_stride(*scale, -4) : 0,
          .scale_channel_stride = scale ? broadcast_stride(*scale, -3) : 0,
          .zero_point = single("the zero_point of features", map.features.zero_point)};
}

/// The FPN paper's level is floor(canonical_level + log2(side / canonical_scale)). As limits on the
/// area, it needs no logarithm on the device, so both back ends choose alike.
void set_area_limits(RoiAlignJob& job, const RoiAlignOptions& options) {
  if (!(options.canonical_scale > 0 && std::isfinite(options.canonical_scale))) {
    fail("canonical_scale is ", options.canonical_scale, "; expected a positive, finite number");
  }
  const auto number_of = [&](int index) {
    return std::trunc(-std::log2(job.levels[index].spatial_scale));
  };
  for (int index = 0; index < job.level_count; ++index) {
    if (index > 0 && job.levels[index].spatial_scale > job.levels[index - 1].spatial_scale) {
      fail("spatial_scale holds ", job.levels[index - 1].spatial_scale, " before ",
           job.levels[index].spatial_scale, "; expected the finest map first");
    }
    constexpr double slack = 1e-6;  // torchvision's
    const double next = double{number_of(0)} + index + 1;
    const double side = options.canonical_scale * std::exp2(next - options.canonical_level - slack);
    const bool is_last = next > number_of(job.level_count - 1);
    job.levels[index].area_limit = is_last ? std::nanf("") : static_cast<float>(side * side);
  }
}

void set_boxes(RoiAlignJob& job, const View& boxes, const View& out) {
  check_array("boxes", boxes, real_types, out.device);
  check_apart("boxes", boxes, out, false);
  const Shape& shape = boxes.shape;
  const bool by_image = shape.rank() == 3 && shape[0] == job.images && shape[2] == 4;
  if (!by_image && !(shape.rank() == 2 && shape[1] == 5)) {
    fail("boxes has shape ", shape, "; expected [", job.images,
         ", n, 4], or [n, 5] with each box's image first");
  }
  const int64_t count = leading(shape, -1).elements();
  if (count > max_extent) fail("boxes has shape ", shape, "; the limit is ", max_extent, " boxes");
  job.boxes = boxes.data;
  job.box_dtype = boxes.dtype;
  job.count = static_cast<int32_t>(count);
  job.per_image = by_image ? static_cast<int32_t>(shape[1]) : 0;
  job.box_strides[0] = by_image ? boxes.strides[0] : 0;
  job.box_strides[1] = boxes.strides[-2];
  job.box_strides[2] = boxes.strides[-1];
}

void set_output(RoiAlignJob& job, const Operand& out) {
  const View& values = array_of("out", out);
  const int64_t height = values.shape[2];
  const int64_t width = values.shape[3];
  check_output("out", values, operand_types, values.device,
               {job.count, job.channels, height, width});
  if (std::max(height, width) > max_output_side) {
    fail("output_size is ", Shape{height, width}, "; the limit is ", max_output_side, " on a side");
  }
  job.height = static_cast<int32_t>(height);
  job.width = static_cast<int32_t>(width);
  job.out = values.data;
  job.out_dtype = values.dtype;
  job.out_strides = strides_of(values);
  job.out_scale = single("the scale of out", out.scale);
  job.out_zero_point = single("the zero_point of out", out.zero_point);
}

}  // namespace

void roi_align(const Context& context, std::span<const FeatureMap> levels, const View& boxes,
               const Operand& out, const RoiAlignOptions& options) {
  if (levels.empty() || levels.size() > RoiAlignJob::max_levels) {
    fail("features holds ", levels.size(), " maps; expected 1 to ", RoiAlignJob::max_levels);
  }
  if (options.sampling_ratio > max_sampling_ratio) {
    fail("sampling_ratio is ", options.sampling_ratio, "; the limit is ", max_sampling_ratio);
  }
  const View& finest = checked_map("features", levels[0].features, context.device);
  const View& result = checked_map("out", out, context.device);
  RoiAlignJob job{};
  for (const FeatureMap& map : levels)
    job.levels[job.level_count++] = level_of(map, finest, result);
  job.dtype = finest.dtype;
  job.images = static_cast<int32_t>(finest.shape[0]);
  job.channels = static_cast<int32_t>(finest.shape[1]);
  job.sampling_ratio = options.sampling_ratio;
  job.aligned = options.aligned;
  set_area_limits(job, options);
  set_boxes(job, boxes, result);
  set_output(job, out);
  const ActiveBackend active(context);
  if (result.shape.elements() == 0) return;
  (context.device.is_cuda() ? cuda::roi_align : cpu::roi_align)(context, job);
}

}  // namespace sievelet

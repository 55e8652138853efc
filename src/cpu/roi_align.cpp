// RoIAlign on the CPU. A task is one box, and vectors run along the channels.
#include "plan/roi_align.hpp"

#include <algorithm>

#include "cpu/floats.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/roi_align.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

/// Channels at a time. Where they lie in planes, few enough that their rows stay in the L1.
constexpr int most_channels = 256;
constexpr int most_planes = 32;

/// Adds a sample's four pixels, for `count` channels from element `first` on.
template <DType From>
HWY_INLINE void add_sample(const RoiLevel& level, int64_t first, int count, const AxisSample& y,
                           const AxisSample& x, float zero_point, float* HWY_RESTRICT sums) {
  const int64_t top = first + y.low * level.strides.row;
  const int64_t bottom = first + y.high * level.strides.row;
  const int64_t left = x.low * level.strides.column;
  const int64_t right = x.high * level.strides.column;
  const float weights[] = {y.low_weight * x.low_weight, y.low_weight * x.high_weight,
                           y.high_weight * x.low_weight, y.high_weight * x.high_weight};
  const void* data = level.data;
  const auto add = [&](int64_t stride) HWY_ATTR {
    for (int i = 0; i < count; ++i) {
      const auto at = [&](int64_t pixel) HWY_ATTR {
        const float value = load_as(data, From, pixel + i * stride);
        return is_byte(From) ? value - zero_point : value;
      };
      sums[i] += weights[0] * at(top + left) + weights[1] * at(top + right) +
                 weights[2] * at(bottom + left) + weights[3] * at(bottom + right);
    }
  };
  level.strides.channel == 1 ? add(1) : add(level.strides.channel);
}

template <DType From>
void sum_bin(const RoiLevel& level, const Region& region, int row, int column, int channel,
             int count, float* sums) {
  const int64_t first = region.image * level.strides.image + channel * level.strides.channel;
  const float zero_point = level.zero_point.at();
  const RoiAxis::Span rows = region.y.span(row);
  const RoiAxis::Span columns = region.x.span(column);
  std::fill_n(sums, count, 0.0F);
  for (int i = rows.begin; i < rows.end; ++i) {
    const AxisSample y = region.y.sample(row, i);
    for (int j = columns.begin; j < columns.end && !y.is_outside(); ++j) {
      const AxisSample x = region.x.sample(column, j);
      if (!x.is_outside()) add_sample<From>(level, first, count, y, x, zero_point, sums);
    }
  }
}

void align_region(const RoiAlignJob& job, int32_t index) {
  const Region region = job.region(index);
  const RoiLevel& level = job.levels[region.level];
  const auto sum = job.dtype == DType::float32    ? sum_bin<DType::float32>
                   : job.dtype == DType::float16  ? sum_bin<DType::float16>
                   : job.dtype == DType::bfloat16 ? sum_bin<DType::bfloat16>
                   : job.dtype == DType::int8     ? sum_bin<DType::int8>
                                                  : sum_bin<DType::uint8>;
  const float out_scale = job.out_scale.at();
  const float out_zero_point = job.out_zero_point.at();
  const MapStrides& strides = job.out_strides;
  const int step = level.strides.channel == 1 ? most_channels : most_planes;
  for (int channel = 0; channel < job.channels; channel += step) {
    const int count = std::min(step, job.channels - channel);
    float factors[most_channels];
    for (int i = 0; i < count; ++i) {
      const int64_t at =
          region.image * level.scale_image_stride + (channel + i) * level.scale_channel_stride;
      factors[i] = (job.images > 0 ? level.scale.at(at) : 1) / region.sample_count();
    }
    for (int row = 0; row < job.height; ++row) {
      for (int column = 0; column < job.width; ++column) {
        float values[most_channels];
        sum(level, region, row, column, channel, count, values);
        for (int i = 0; i < count; ++i) values[i] *= factors[i];
        for (int i = 0; i < (is_byte(job.out_dtype) ? count : 0); ++i) {
          values[i] = round_to_grid(values[i] / out_scale) + out_zero_point;
        }
        const int64_t first = index * strides.image + channel * strides.channel +
                              row * strides.row + column * strides.column;
        write_floats(job.out, job.out_dtype, first, strides.channel, count, values);
      }
    }
  }
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(align_region);

void roi_align(const Context&, const RoiAlignJob& job) {
  const int threads = threads_for(4.0 * job.count * job.channels * job.height * job.width);
  parallel_for(job.count, threads, [&](int64_t index) {
    HWY_DYNAMIC_DISPATCH(align_region)(job, static_cast<int32_t>(index));
  });
}

}  // namespace sievelet::cpu
#endif

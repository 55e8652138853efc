// RoIAlign as both back ends take it, with the geometry that they share.
#pragma once

#include <cmath>

#include "core/arithmetic.hpp"
#include "sievelet/context.hpp"

namespace sievelet {

/// A number, or one element of an array on the device.
struct RoiParameter {
  float number = 0;
  DType dtype = DType::float32;
  const void* data = nullptr;

  [[nodiscard]] SIEVELET_INLINE float at(int64_t index = 0) const {
    return data == nullptr ? number : load_as(data, dtype, index);
  }
};

/// Strides of `[B or K, C, H, W]`, in elements.
struct MapStrides {
  int64_t image;
  int64_t channel;
  int64_t row;
  int64_t column;
};

struct RoiLevel {
  const void* data;
  MapStrides strides;
  int32_t height;
  int32_t width;
  float spatial_scale;
  float area_limit;  ///< a box at least this large goes on to the next level
  RoiParameter scale;
  int64_t scale_image_stride;
  int64_t scale_channel_stride;
  RoiParameter zero_point;
};

/// Two neighbouring pixels along an axis, and their weights. Outside the map both weights are 0.
struct alignas(16) AxisSample {
  int32_t low;
  int32_t high;
  float low_weight;
  float high_weight;

  [[nodiscard]] SIEVELET_INLINE bool is_outside() const { return low_weight == 0; }
};

/// Where a box's samples lie along one axis of its map.
struct RoiAxis {
  float start;
  float bin_size;
  int32_t samples;  ///< in each bin
  int32_t extent;   ///< of the map

  struct Span {
    int32_t begin;
    int32_t end;
  };

  /// Covers a bin's samples that lie on the map, so that a vast box costs no more than the map.
  [[nodiscard]] SIEVELET_INLINE Span span(int bin) const {
    if (samples <= 4 || !(bin_size > 0)) return {0, samples};
    const auto sample_at = [&](float position, float margin) {
      const float index = (position - (start + float(bin) * bin_size)) / bin_size * float(samples);
      return static_cast<int32_t>(std::fmin(std::fmax(index + margin, 0.0F), float(samples)));
    };
    return {sample_at(-2, -1), sample_at(float(extent) + 1, 2)};
  }

  [[nodiscard]] SIEVELET_INLINE AxisSample sample(int bin, int index) const {
    const float position =
        start + float(bin) * bin_size + (float(index) + 0.5F) * bin_size / float(samples);
    if (!(position >= -1 && position <= float(extent))) return {};
    if (position >= float(extent - 1)) return {extent - 1, extent - 1, 1, 0};
    const float inside = position > 0 ? position : 0;
    const auto low = static_cast<int32_t>(inside);
    const float share = inside - float(low);
    return {low, low + 1, 1 - share, share};
  }
};

/// A box on its map. One that has no map, or is not finite, has no samples and gives zeros.
struct Region {
  int32_t image = 0;
  int32_t level = 0;
  RoiAxis y = {};
  RoiAxis x = {};

  [[nodiscard]] SIEVELET_INLINE float sample_count() const {
    return y.samples > 0 && x.samples > 0 ? float(y.samples) * float(x.samples) : 1;
  }
};

struct RoiAlignJob {
  static constexpr int max_levels = 8;

  RoiLevel levels[max_levels];
  int32_t level_count;
  DType dtype;
  int32_t images;
  int32_t channels;

  const void* boxes;
  DType box_dtype;
  int32_t count;
  int32_t per_image;  ///< 0 where each box names its image
  int64_t box_strides[3];

  int32_t height;
  int32_t width;
  int32_t sampling_ratio;
  bool aligned;

  void* out;
  DType out_dtype;
  MapStrides out_strides;
  RoiParameter out_scale;
  RoiParameter out_zero_point;

  [[nodiscard]] SIEVELET_INLINE Region region(int32_t index) const {
    const int32_t group = per_image > 0 ? index / per_image : 0;
    const int64_t first = group * box_strides[0] + (index - group * per_image) * box_strides[1];
    const int skipped = per_image > 0 ? 0 : 1;
    float edges[4];
    SIEVELET_UNROLL
    for (int i = 0; i < 4; ++i)
      edges[i] = load_as(boxes, box_dtype, first + (skipped + i) * box_strides[2]);
    Region found{.image = group};
    if (per_image == 0) {
      const auto image = load_as<double>(boxes, box_dtype, first);
      if (!(image >= 0 && image < images)) return {};
      found.image = static_cast<int32_t>(image);
    }
    if (level_count > 1) {
      const float area = (edges[2] - edges[0]) * (edges[3] - edges[1]);
      while (found.level < level_count && area >= levels[found.level].area_limit) ++found.level;
      if (!(area >= 0) || found.level == level_count) return {};
    }
    const RoiLevel& level = levels[found.level];
    found.y = axis(edges[1], edges[3], level.spatial_scale, height, level.height);
    found.x = axis(edges[0], edges[2], level.spatial_scale, width, level.width);
    return found;
  }

 private:
  [[nodiscard]] SIEVELET_INLINE RoiAxis axis(float low, float high, float scale, int32_t bins,
                                             int32_t extent) const {
    const float shift = aligned ? 0.5F : 0;
    const float start = low * scale - shift;
    const float size = (high * scale - shift) - start;
    if (extent == 0 || !(magnitude(size) < infinity)) return {};
    const float bin_size = (aligned || size > 1 ? size : 1) / float(bins);
    const float one_a_pixel = std::fmin(std::fmax(std::ceil(bin_size), 0.0F), 0x1p24F);
    return {start, bin_size,
            sampling_ratio > 0 ? sampling_ratio : static_cast<int32_t>(one_a_pixel), extent};
  }
};

namespace cpu {
void roi_align(const Context& context, const RoiAlignJob& job);
}  // namespace cpu

namespace cuda {
void roi_align(const Context& context, const RoiAlignJob& job);
}  // namespace cuda

}  // namespace sievelet

// What the operators on images ask of a back end: convolution, the passes before it, and pooling.
#pragma once

#include "core/grid.hpp"
#include "core/program.hpp"
#include "plan/product.hpp"
#include "sievelet/context.hpp"
#include "weights/filter.hpp"

namespace sievelet {

/// How a window moves along one axis of an image.
struct Window {
  int32_t input = 0;
  int32_t output = 0;
  int32_t size = 1;
  int32_t stride = 1;
  int32_t padding = 0;  ///< before the first pixel
  int32_t dilation = 1;

  /// The window that visits each of `extent` pixels once.
  static Window over(int32_t extent) { return {.input = extent, .output = extent}; }

  /// Where a tap of the window for one result lies in the input.
  [[nodiscard]] SIEVELET_INLINE int32_t at(int32_t result, int32_t tap = 0) const {
    return result * stride - padding + tap * dilation;
  }
  [[nodiscard]] SIEVELET_INLINE bool holds(int32_t position) const {
    return static_cast<uint32_t>(position) < static_cast<uint32_t>(input);
  }
  [[nodiscard]] bool pads() const { return padding > 0 || at(output - 1, size - 1) >= input; }
  [[nodiscard]] bool is_identity() const { return size == 1 && stride == 1 && !pads(); }
};

/// A `[B, C, H, W]` array. Strides are in elements.
struct Images {
  void* data = nullptr;
  DType dtype = DType::int8;
  int32_t batch = 0;
  int32_t channels = 0;
  int64_t image_stride = 0;
  int64_t channel_stride = 0;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;

  [[nodiscard]] SIEVELET_INLINE int64_t offset(int32_t image, int32_t row, int32_t column) const {
    return image * image_stride + row * row_stride + column * pixel_stride;
  }

  /// Whether channels are contiguous, and every pixel starts at a multiple of `bytes`.
  [[nodiscard]] bool is_aligned(int bytes) const {
    const int64_t starts = (image_stride | row_stride | pixel_stride) * size_of(dtype);
    return channel_stride == 1 && (reinterpret_cast<int64_t>(data) | starts) % bytes == 0;
  }
};

/// A scale or zero point, whose rows are images and whose columns are channels.
template <class T>
SIEVELET_INLINE T parameter_at(const Source& source, int32_t image, int32_t channel = 0) {
  if (source.data == nullptr) return T(source.constant);
  return load_as<T>(source.data, source.dtype,
                    image * source.row_stride + channel * source.column_stride);
}

/// What a convolution kernel is told beside its `Product`, whose tokens are the result's pixels.
struct Convolution {
  /// Bytes whose channels are contiguous. On a GPU, pixels are whole, aligned vectors of 16.
  Images x;
  Window down;
  Window across;
  FilterOrder order;
  Source zero_point;  ///< what the padding holds

  [[nodiscard]] SIEVELET_INLINE int32_t pixels() const {
    return x.batch * down.output * across.output;
  }

  /// Where a pixel of the result lies.
  struct Pixel {
    int32_t image;
    int32_t row;
    int32_t column;
  };
  [[nodiscard]] SIEVELET_INLINE Pixel pixel_at(uint32_t index) const {
    const uint32_t line = index / across.output;
    return {int32_t(line / down.output), int32_t(line % down.output),
            int32_t(index % across.output)};
  }
};

/// The sm_80 kernel keeps where each of a tile's windows starts.
inline constexpr int window_table_bytes = 128 * 16;

/// Finds the largest magnitude in each of `parts` parts of each image, as the bits of a float.
struct ReachSearch {
  static constexpr int most_parts = 128;

  Images x;
  Axes members;  ///< of one image
  int32_t parts;
  uint32_t* reaches;
};

/// Copies or quantizes images of any strides to channels-last bytes, on a GPU. Pixels are written
/// in whole vectors of 16, whose spare bytes become zero.
struct ImageCopy {
  Images from;
  Images to;
  int32_t height;
  Window across;           ///< the taps that are folded into each pixel of `to`
  int32_t fold_pitch = 0;  ///< as in `FilterOrder`
  float scale = 1;
  Source zero_point = {};

  // With a `ReachSearch` before it, each image gets a symmetric scale of its own.
  const uint32_t* reaches = nullptr;
  int32_t parts = 0;
  float* scales = nullptr;
  int32_t scale_copies = 1;  ///< written for each image, one after another
};

struct MaxPool {
  Images x;
  Images y;
  Window down;
  Window across;
};

struct AveragePool {
  Images x;
  int32_t height;
  int32_t width;
  Source scale;
  Source zero_point;
  Images y;
  float y_scale;  ///< if y is bytes
  float y_zero_point;

  SIEVELET_INLINE void publish(int32_t image, int32_t channel, float sum) const {
    const float mean = sum / static_cast<float>(int64_t{height} * width);
    float value = (mean - parameter_at<float>(zero_point, image, channel)) *
                  parameter_at<float>(scale, image, channel);
    if (is_byte(y.dtype)) {
      value = clamped(round_to_grid(value / y_scale) + y_zero_point, float(lowest_of(y.dtype)),
                      float(highest_of(y.dtype)));
    }
    store_as(y.data, y.dtype, image * y.image_stride + channel * y.channel_stride, value);
  }
};

struct ImageBackend {
  /// Runs the kernel of the product's plan.
  void (*convolve)(const Context&, const Product&, const Convolution&, const Program&);
  /// The sum of each window, for a weight's zero points. A padded pixel counts as `real_channels`
  /// zero points.
  void (*sum_windows)(const Context&, const Convolution&, int32_t real_channels, int32_t* sums);
  void (*max_pool)(const Context&, const MaxPool&);
  void (*average_pool)(const Context&, const AveragePool&);
  // Only a GPU has these. The CPU loses nothing by `find_grids` and a program.
  void (*find_reaches)(const Context&, const ReachSearch&) = nullptr;
  void (*copy_images)(const Context&, const ImageCopy&) = nullptr;
};

namespace cpu {
const ImageBackend& image_backend();
}  // namespace cpu

namespace cuda {
const ImageBackend& image_backend();
}  // namespace cuda

inline const ImageBackend& image_backend(Device device) {
  return device.is_cuda() ? cuda::image_backend() : cpu::image_backend();
}

}  // namespace sievelet

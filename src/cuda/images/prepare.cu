// The passes before a convolution: each image's largest magnitude, the copy to channels-last bytes,
// and the sums of windows.
#include "cuda/common/launch.hpp"
#include "cuda/common/pieces.cuh"
#include "cuda/images/kernels.hpp"
#include "cuda/rowwise/pass.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;
constexpr int vector_bytes = 16;

/// Magnitudes order as their bits do, with NaN on top.
SIEVELET_DEVICE uint32_t magnitude_bits(float value) { return word(value) & 0x7FFFFFFF; }

template <class Body>
SIEVELET_DEVICE void with_float_type(DType dtype, Body body) {
  with_dtype<DType::float16, DType::bfloat16, DType::float32>(dtype, body);
}

template <class Body>
SIEVELET_DEVICE void with_any_type(DType dtype, Body body) {
  with_dtype<DType::float16, DType::bfloat16, DType::float32, DType::int8, DType::uint8>(dtype,
                                                                                         body);
}

/// With `Pieces`, the members are whole, aligned pieces.
template <bool Pieces>
__global__ void __launch_bounds__(threads)
    reach_kernel(const __grid_constant__ ReachSearch search) {
  __shared__ uint32_t of_warps[threads / 32];
  constexpr int each = Pieces ? piece : 1;
  constexpr int in_flight = 4;
  const int64_t start = int64_t{blockIdx.x / search.parts} * search.x.image_stride;
  const int64_t step = int64_t{search.parts} * threads * each;
  const int64_t last = search.members.count - each;
  uint32_t reach = 0;
  begin_pass();
  with_float_type(search.x.dtype, [&](auto type) {
    constexpr DType dtype = decltype(type)::value;
    int64_t member = (blockIdx.x % search.parts * threads + threadIdx.x) * each;
    for (; member <= last; member += in_flight * step) {
      float values[in_flight][each];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int64_t index = member + i * step <= last ? member + i * step : member;
        const int64_t offset = start + (Pieces ? index : search.members.offset(index));
        if constexpr (Pieces) {
          fetch_aligned<size_of(dtype)>(search.x.data, offset, values[i]);
        } else {
          values[i][0] = load_as(in_global(search.x.data), dtype, offset);
        }
      }
#pragma unroll
      for (auto& some : values) {
        if constexpr (Pieces) decode<dtype>(some);
#pragma unroll
        for (const float value : some) reach = max(reach, magnitude_bits(value));
      }
    }
  });
  reach = __reduce_max_sync(all_lanes, reach);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = reach;
  __syncthreads();
  reach = __reduce_max_sync(all_lanes, of_warps[threadIdx.x % (threads / 32)]);
  if (threadIdx.x == 0) search.reaches[blockIdx.x] = reach;
}

/// A block takes a run of pixels of one image, and a thread a few of their vectors.
struct CopyTiling {
  uint32_t vectors;  ///< in a pixel
  uint32_t pixels;   ///< of a block
  uint32_t blocks;   ///< of an image
};

/// Turns one image's values into bytes.
class ImageQuantizer {
 public:
  SIEVELET_DEVICE ImageQuantizer(const ImageCopy& job, int32_t image)
      : scale(job.reaches == nullptr ? job.scale : dynamic_scale(job, image)),
        zero_point(parameter_at<int>(job.zero_point, image)),
        reciprocal_(1 / scale),
        to_(job.to.dtype) {}

  template <bool FromBytes>
  [[nodiscard]] SIEVELET_DEVICE uint4 encoded(float (&values)[vector_bytes]) const {
    if (!FromBytes && has_safe_reciprocal(scale)) {
#pragma unroll
      for (float& value : values) {
        value = exact_quotient(bounded(value, grid_reach * scale), scale, reciprocal_);
      }
    } else if (!FromBytes) {
#pragma unroll
      for (float& value : values) value = round_to_grid(value / scale);
    }
    with_dtype<DType::int8, DType::uint8>(to_, [&](auto to) {
      encode<decltype(to)::value>(values, FromBytes ? 0 : zero_point);
      encode<decltype(to)::value>(values + piece, FromBytes ? 0 : zero_point);
    });
    return {word(values[0]), word(values[1]), word(values[piece]), word(values[piece + 1])};
  }

  const float scale;
  const int zero_point;

 private:
  static SIEVELET_DEVICE float dynamic_scale(const ImageCopy& job, int32_t image) {
    uint32_t reach = 0;
    for (int part = lane_index(); part < job.parts; part += 32) {
      reach = max(reach, job.reaches[int64_t{image} * job.parts + part]);
    }
    reach = __reduce_max_sync(all_lanes, reach);
    return grid_for({0, bits_as<float>(reach)}, DType::int8, true).scale;
  }

  const float reciprocal_;
  const DType to_;
};

/// The values of one word of the copy: `count` channels, then real zeros.
template <DType From>
SIEVELET_DEVICE void load_word(const Images& x, int64_t offset, int count,
                               const ImageQuantizer& quantizer, float* values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = is_byte(From) ? float(quantizer.zero_point) : 0;
    if (i < count) values[i] = load_as(in_global(x.data), From, offset + i * x.channel_stride);
  }
}

/// For one of an image's `count` threads.
SIEVELET_DEVICE void write_scales(const ImageCopy& job, int32_t image, float scale, int64_t thread,
                                  int64_t count) {
#pragma unroll 1
  for (int64_t i = thread; job.scales != nullptr && i < job.scale_copies; i += count) {
    job.scales[int64_t{image} * job.scale_copies + i] = scale;
  }
}

/// One vector of the copy, from any strides. Each of its words is four channels of one tap.
template <DType From>
SIEVELET_DEVICE uint4 gathered_vector(const ImageCopy& job, const ImageQuantizer& quantizer,
                                      int64_t row_start, int32_t column, uint32_t vector) {
  const Images& x = job.from;
  const uint32_t pitch = job.fold_pitch != 0 ? job.fold_pitch : UINT32_MAX;
  int32_t tap = vector * vector_bytes / pitch;
  uint32_t channel = vector * vector_bytes % pitch;
  float values[vector_bytes];
  uint32_t kept[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int32_t along = job.across.at(column, tap);
    const int count = tap < job.across.size ? min(max(x.channels - int(channel), 0), 4) : 0;
    const int loaded = job.across.holds(along) ? count : 0;
    const int64_t offset = row_start + along * x.pixel_stride + channel * x.channel_stride;
    load_word<From>(x, offset, loaded, quantizer, values + 4 * i);
    kept[i] = __funnelshift_lc(UINT32_MAX, 0, 8 * count);
    channel += 4;
    if (channel == pitch) channel = 0, ++tap;
  }
  const uint4 bytes = quantizer.encoded<is_byte(From)>(values);
  return {bytes.x & kept[0], bytes.y & kept[1], bytes.z & kept[2], bytes.w & kept[3]};
}

/// With `Vectors`, x is floats whose pixels are whole, aligned runs of 16.
template <bool Vectors>
__global__ void __launch_bounds__(threads)
    copy_kernel(const __grid_constant__ ImageCopy job, CopyTiling tiling) {
  const uint32_t width = job.across.output;
  const int32_t image = blockIdx.x / tiling.blocks;
  const uint32_t block = blockIdx.x % tiling.blocks;
  const uint32_t first = block * tiling.pixels;
  const uint32_t pixels = min(tiling.pixels, job.height * width - first);
  begin_pass();
  const ImageQuantizer quantizer(job, image);
  write_scales(job, image, quantizer.scale, int64_t{block} * threads + threadIdx.x,
               int64_t{tiling.blocks} * threads);

  // Neighbouring threads go along whichever axis of x is contiguous.
  const bool by_channel = Vectors || job.fold_pitch != 0 || job.from.channel_stride == 1;
  const auto copy = [&](auto vector_at) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < pixels * tiling.vectors; i += threads) {
      const uint32_t inner = by_channel ? tiling.vectors : pixels;
      const uint32_t vector = by_channel ? i % inner : i / inner;
      const uint32_t pixel = first + (by_channel ? i / inner : i % inner);
      const int32_t row = pixel / width;
      const int32_t column = pixel % width;
      auto* to = static_cast<uint8_t*>(job.to.data) + job.to.offset(image, row, column);
      in_global(reinterpret_cast<uint4*>(to))[vector] = vector_at(row, column, vector);
    }
  };
  if constexpr (Vectors) {
    with_float_type(job.from.dtype, [&](auto type) {
      copy([&](int32_t row, int32_t column, uint32_t vector) {
        constexpr DType from = decltype(type)::value;
        const int64_t offset = job.from.offset(image, row, column) + vector * vector_bytes;
        float values[vector_bytes];
        fetch_aligned<size_of(from)>(job.from.data, offset, values);
        fetch_aligned<size_of(from)>(job.from.data, offset + piece, values + piece);
        decode<from>(values);
        decode<from>(values + piece);
        return quantizer.encoded<false>(values);
      });
    });
  } else {
    with_any_type(job.from.dtype, [&](auto type) {
      copy([&](int32_t row, int32_t column, uint32_t vector) {
        return gathered_vector<decltype(type)::value>(
            job, quantizer, job.from.offset(image, row, 0), column, vector);
      });
    });
  }
}

/// Words of shared memory for each warp of `fold_kernel`.
constexpr int fold_words = 1024;

/// Folds the taps of pixels of up to four channels, each of which is one word. A warp takes `run`
/// results in a row, and quantizes the pixels under them once.
__global__ void __launch_bounds__(threads)
    fold_kernel(const __grid_constant__ ImageCopy job, int32_t run, uint32_t runs) {
  __shared__ uint32_t of_warps[threads / 32][fold_words];
  const Images& x = job.from;
  const Window& across = job.across;
  const uint32_t index = blockIdx.x * (threads / 32) + warp_index();
  const uint32_t line = index / runs;
  const int32_t image = line / job.height;
  const int32_t row = line % job.height;
  const int32_t first = index % runs * run;
  begin_pass();
  if (image >= x.batch) return;
  const ImageQuantizer quantizer(job, image);
  const uint32_t warps = job.height * runs;
  write_scales(job, image, quantizer.scale, int64_t{index % warps} * 32 + lane_index(),
               int64_t{warps} * 32);

  uint32_t* pixels = of_warps[warp_index()];
  const int count = min(run, across.output - first);
  const int span = across.at(first + count - 1, across.size - 1) - across.at(first) + 1;
  const uint32_t kept = __funnelshift_lc(UINT32_MAX, 0, 8 * x.channels);
  with_any_type(x.dtype, [&](auto type) {
    constexpr DType from = decltype(type)::value;
#pragma unroll 1
    for (int at = lane_index(); at < span; at += 4 * 32) {
      float values[vector_bytes];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int32_t along = across.at(first) + at + 32 * i;
        load_word<from>(x, x.offset(image, row, along), across.holds(along) ? x.channels : 0,
                        quantizer, values + 4 * i);
      }
      const uint4 bytes = quantizer.encoded<is_byte(from)>(values);
      pixels[at] = bytes.x & kept, pixels[at + 32] = bytes.y & kept;
      pixels[at + 64] = bytes.z & kept, pixels[at + 96] = bytes.w & kept;
    }
  });
  __syncwarp();

  // A lane keeps to one of a pixel's vectors, of which there is a power of two.
  const int vectors = job.to.channels / vector_bytes;
  const int tap = lane_index() % vectors * 4;
  auto* to = in_global(reinterpret_cast<uint4*>(static_cast<uint8_t*>(job.to.data) +
                                                job.to.offset(image, row, first))) +
             lane_index();
  for (int result = lane_index() / vectors; result < count; result += 32 / vectors, to += 32) {
    const auto word_at = [&](int i) {
      return tap + i < across.size ? pixels[result * across.stride + (tap + i) * across.dilation]
                                   : 0;
    };
    *to = {word_at(0), word_at(1), word_at(2), word_at(3)};
  }
}

constexpr int window_lanes = 4;

__global__ void __launch_bounds__(threads)
    window_sums_kernel(const __grid_constant__ Convolution conv, int32_t real_channels,
                       int32_t* sums) {
  const int64_t index = (int64_t{blockIdx.x} * threads + threadIdx.x) / window_lanes;
  const int lane = threadIdx.x % window_lanes;
  const auto [image, row, column] = conv.pixel_at(min(index, int64_t{conv.pixels() - 1}));
  begin_pass();
  const int padding = lane == 0 ? parameter_at<int>(conv.zero_point, image) * real_channels : 0;
  int sum = 0;
  for (int r = 0; r < conv.down.size; ++r) {
    for (int s = 0; s < conv.across.size; ++s) {
      const int32_t down = conv.down.at(row, r);
      const int32_t along = conv.across.at(column, s);
      if (!conv.down.holds(down) || !conv.across.holds(along)) {
        sum += padding;
        continue;
      }
      const auto* pixel = reinterpret_cast<const uint4*>(static_cast<uint8_t*>(conv.x.data) +
                                                         conv.x.offset(image, down, along));
      for (int vector = lane; vector < conv.x.channels / vector_bytes; vector += window_lanes) {
        const uint4 bytes = in_global(pixel)[vector];
        for (const uint32_t four : {bytes.x, bytes.y, bytes.z, bytes.w}) {
          sum = conv.x.dtype == DType::int8 ? __dp4a(int(four), 0x01010101, sum)
                                            : int(__dp4a(four, 0x01010101U, uint32_t(sum)));
        }
      }
    }
  }
  for (int distance = 1; distance < window_lanes; distance *= 2) {
    sum += __shfl_xor_sync(all_lanes, sum, distance);
  }
  if (lane == 0 && index < conv.pixels()) sums[index] = sum;
}

}  // namespace

void find_reaches(const Context& context, const ReachSearch& search) {
  const Images& x = search.x;
  const Axes& members = search.members;
  const int64_t starts = reinterpret_cast<int64_t>(x.data) | x.image_stride * size_of(x.dtype);
  const Geometry geometry{int64_t{x.batch} * search.parts, threads};
  if (members.rank == 1 && members.inner_stride() == 1 && members.count % piece == 0 &&
      starts % vector_bytes == 0) {
    return launch<reach_kernel<true>>(context, geometry, search);
  }
  launch<reach_kernel<false>>(context, geometry, search);
}

void copy_images(const Context& context, const ImageCopy& job) {
  const Images& x = job.from;
  const int64_t pixels = int64_t{job.height} * job.across.output;
  CopyTiling tiling{};
  tiling.vectors = job.to.channels / vector_bytes;
  const Window& across = job.across;
  const int64_t spare = fold_words - 1 - int64_t{across.size - 1} * across.dilation;
  if (job.fold_pitch == 4 && spare >= 0 && 32 % tiling.vectors == 0) {
    // A few images are cut finer, to fill the device.
    const int64_t lines = int64_t{x.batch} * job.height;
    const int64_t most = std::min<int64_t>(spare / across.stride + 1, lines < 2048 ? 56 : 256);
    const auto runs = static_cast<uint32_t>(ceil_div(across.output, most));
    return launch<fold_kernel>(context, {ceil_div(lines * runs, threads / 32), threads}, job,
                               static_cast<int32_t>(ceil_div(across.output, runs)), runs);
  }
  // Larger runs share the cost of a block's start, once there are enough blocks to fill the device.
  const int64_t all = x.batch * pixels * tiling.vectors;
  const int64_t each = threads * std::clamp<int64_t>(all >> 19, 1, 4);
  tiling.pixels = static_cast<uint32_t>(std::max<int64_t>(each / tiling.vectors, 1));
  tiling.blocks = static_cast<uint32_t>(ceil_div(pixels, tiling.pixels));
  const Geometry geometry{int64_t{x.batch} * tiling.blocks, threads};
  if (!is_byte(x.dtype) && x.is_aligned(vector_bytes) && x.channels % vector_bytes == 0) {
    return launch<copy_kernel<true>>(context, geometry, job, tiling);
  }
  launch<copy_kernel<false>>(context, geometry, job, tiling);
}

void sum_windows(const Context& context, const Convolution& conv, int32_t real_channels,
                 int32_t* sums) {
  const int64_t blocks = ceil_div(conv.pixels(), int64_t{threads / window_lanes});
  launch<window_sums_kernel>(context, {blocks, threads}, conv, real_channels, sums);
}

}  // namespace sievelet::cuda

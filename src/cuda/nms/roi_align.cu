// RoIAlign for a whole pyramid and batch. A block takes some channels of one box, and a thread
// takes eight channels of one bin at a time.
//
// With channels-last features the lanes run along the channels, and load vectors. A head that
// flattens its input wants [C, height, width], so the block transposes its results in shared memory
// and writes them as one run. With any other features the lanes run along the bins.
#include <algorithm>

#include "cuda/common/launch.hpp"
#include "cuda/common/ptx.cuh"
#include "plan/roi_align.hpp"

namespace sievelet::cuda {
namespace {

constexpr int vector = 8;
constexpr int most_threads = 256;
constexpr int table_size = 64;  ///< of each axis's samples; any further ones are computed when used

enum class Store : uint8_t { elements, vectors, transposed };

struct Tiling {
  int channels;  ///< of a block
  int parts;     ///< blocks for each box
  Store store;
};

/// int8 stands for either type of byte.
template <DType From>
using Element = std::conditional_t<From == DType::float32, uint32_t,
                                   std::conditional_t<is_half(From), uint16_t, uint8_t>>;

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Words {
  uint32_t words[2 * sizeof(T)];
};

/// Eight channels of one image of a map.
template <DType From, bool ChannelsLast>
class Pixels {
 public:
  using T = Element<From>;

  SIEVELET_DEVICE Pixels(const RoiAlignJob& job, const RoiLevel& level)
      : stride_(level.strides.channel),
        sign_bits_(job.dtype == DType::int8 ? 0x80808080 : 0),
        zero_(From == DType::int8 ? 0x1p23F + level.zero_point.at() - lowest_of(job.dtype) : 0) {}

  /// Channels from `count` on repeat the last.
  SIEVELET_DEVICE void add(const T* pixel, int count, float weight, float (&sums)[vector]) const {
    if constexpr (ChannelsLast) {
      const auto loaded = *reinterpret_cast<const Words<T>*>(pixel);
      constexpr int each = 4 / sizeof(T);
#pragma unroll
      for (int i = 0; i < vector; ++i)
        sums[i] = fused(weight, value_of(loaded.words[i / each], i % each), sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < vector; ++i)
        sums[i] = fused(weight, value_of(pixel[min(i, count - 1) * stride_], 0), sums[i]);
    }
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE float value_of(uint32_t word, int part) const {
    if (From == DType::float32) return __uint_as_float(word);
    if (From == DType::float16) return from_float16(word >> 16 * part);
    if (From == DType::bfloat16) return __uint_as_float(part == 0 ? word << 16 : word & 0xFFFF0000);
    // The byte becomes the low digits of 2^23, which is four times as fast as a conversion.
    return __uint_as_float(__byte_perm(word ^ sign_bits_, 0x4B000000, 0x7540 + part)) - zero_;
  }

  int64_t stride_;
  uint32_t sign_bits_;
  float zero_;
};

/// Calls `body` with the results in the output's type, as unsigned integers of its size.
template <class Body>
SIEVELET_DEVICE void with_bits(const RoiAlignJob& job, const float (&values)[vector], Body body) {
  const auto each = [&](auto convert) {
    decltype(convert(0.0F)) bits[vector];
#pragma unroll
    for (int i = 0; i < vector; ++i) bits[i] = convert(values[i]);
    body(bits);
  };
  if (job.out_dtype == DType::float32)
    return each([](float value) { return __float_as_uint(value); });
  if (job.out_dtype == DType::float16) return each([](float value) { return to_float16(value); });
  if (job.out_dtype == DType::bfloat16) return each([](float value) { return to_bfloat16(value); });
  const float scale = job.out_scale.at();
  const float zero_point = job.out_zero_point.at();
  const float lowest = lowest_of(job.out_dtype);
  const auto byte_of = [&](float steps) {
    const float whole = clamped(steps + zero_point, lowest, lowest + 255);
    return static_cast<uint8_t>(__float_as_uint(whole + rounder));
  };
  if (!has_safe_reciprocal(scale))
    return each([&](float value) { return byte_of(round_to_grid(value / scale)); });
  const float reciprocal = 1 / scale;
  each([&](float value) { return byte_of(divide_and_round(value, scale, reciprocal)); });
}

template <class T>
SIEVELET_DEVICE void store_vector(T* to, const T (&bits)[vector]) {
  constexpr int each = 4 / sizeof(T);
  Words<T> packed{};
#pragma unroll
  for (int i = 0; i < vector; ++i)
    packed.words[i / each] |= uint32_t{bits[i]} << i % each * 8 * sizeof(T);
  *reinterpret_cast<Words<T>*>(to) = packed;
}

template <DType From, bool ChannelsLast>
__global__ void __launch_bounds__(most_threads, 3)
    roi_align_kernel(const __grid_constant__ RoiAlignJob job, const Tiling tiling) {
  __shared__ AxisSample tables[2][table_size];
  const int index = blockIdx.x / tiling.parts;
  const int first_channel = blockIdx.x % tiling.parts * tiling.channels;
  const int channels = min(tiling.channels, job.channels - first_channel);
  const int bins = job.height * job.width;
  wait_for_previous_kernel();

  const Region region = job.region(index);
  for (int at = threadIdx.x; at < 2 * table_size; at += blockDim.x) {
    const RoiAxis axis = at < table_size ? region.y : region.x;
    const int sample = at % table_size;
    if (axis.samples > 0) {
      tables[at / table_size][sample] = axis.sample(sample / axis.samples, sample % axis.samples);
    }
  }
  __syncthreads();
  const auto sample_of = [&](const RoiAxis& axis, const AxisSample* table, int bin, int sample) {
    const int at = bin * min(axis.samples, table_size) + sample;
    return at < table_size ? table[at] : axis.sample(bin, sample);
  };

  const RoiLevel& level = job.levels[region.level];
  const MapStrides from = level.strides;
  const Pixels<From, ChannelsLast> pixels(job, level);
  const auto* image = static_cast<const Element<From>*>(level.data) + region.image * from.image;
  const float share = 1 / region.sample_count();
  const MapStrides& to = job.out_strides;
  const int64_t first_out = index * to.image + first_channel * to.channel;
  const int vectors = ceil_div(channels, vector);
  for (int item = threadIdx.x; item < vectors * bins; item += blockDim.x) {
    const int bin = ChannelsLast ? item / vectors : item % bins;
    const int channel = (ChannelsLast ? item % vectors : item / bins) * vector;
    const int count = ChannelsLast ? vector : min(vector, channels - channel);
    const int row = bin / job.width;
    const int column = bin % job.width;
    const RoiAxis::Span rows = region.y.span(row);
    const RoiAxis::Span columns = region.x.span(column);
    const auto* first = image + (first_channel + channel) * from.channel;
    float sums[vector] = {};
    for (int i = rows.begin; i < rows.end; ++i) {
      const AxisSample y = sample_of(region.y, tables[0], row, i);
      if (y.is_outside()) continue;
      const auto* top = first + y.low * from.row;
      const auto* bottom = first + y.high * from.row;
#pragma unroll 1
      for (int j = columns.begin; j < columns.end; ++j) {
        const AxisSample x = sample_of(region.x, tables[1], column, j);
        if (x.is_outside()) continue;
        const int64_t left = x.low * from.column;
        const int64_t right = x.high * from.column;
        pixels.add(top + left, count, y.low_weight * x.low_weight, sums);
        pixels.add(top + right, count, y.low_weight * x.high_weight, sums);
        pixels.add(bottom + left, count, y.high_weight * x.low_weight, sums);
        pixels.add(bottom + right, count, y.high_weight * x.high_weight, sums);
      }
    }
    const auto* scales = job.images == 0 ? nullptr : static_cast<const float*>(level.scale.data);
    if (From == DType::int8 && scales != nullptr) {
      scales += region.image * level.scale_image_stride;
#pragma unroll
      for (int i = 0; i < vector; ++i) {
        const int own = first_channel + channel + min(i, count - 1);
        sums[i] *= share * scales[own * level.scale_channel_stride];
      }
    } else {
#pragma unroll
      for (float& sum : sums) sum *= share * level.scale.number;
    }
    with_bits(job, sums, [&]<class T>(const T(&bits)[vector]) {
      if (ChannelsLast && tiling.store == Store::transposed) {
        T* staged = reinterpret_cast<T*>(shared_memory()) + channel * bins + bin;
#pragma unroll
        for (int i = 0; i < vector; ++i) staged[i * bins] = bits[i];
        return;
      }
      T* out = static_cast<T*>(job.out) + first_out + channel * to.channel + row * to.row +
               column * to.column;
      if (ChannelsLast && tiling.store == Store::vectors) return store_vector(out, bits);
#pragma unroll
      for (int i = 0; i < vector; ++i) {
        if (i < count) out[i * to.channel] = bits[i];
      }
    });
  }
  if (!ChannelsLast || tiling.store != Store::transposed) return;
  __syncthreads();
  const int bytes = is_byte(job.out_dtype) ? 1 : is_half(job.out_dtype) ? 2 : 4;
  auto* run = reinterpret_cast<uint2*>(static_cast<std::byte*>(job.out) + first_out * bytes);
  for (int at = threadIdx.x; at < vectors * bins * bytes; at += blockDim.x) {
    __stcs(run + at, reinterpret_cast<const uint2*>(shared_memory())[at]);
  }
}

bool is_aligned(const void* data, DType dtype) {
  return reinterpret_cast<uintptr_t>(data) % std::min<size_t>(16, vector * size_of(dtype)) == 0;
}

bool has_vectors(const void* data, DType dtype, const MapStrides& strides) {
  return strides.channel == 1 && is_aligned(data, dtype) &&
         (strides.image | strides.row | strides.column) % vector == 0;
}

Tiling tiling_for(const RoiAlignJob& job, bool channels_last) {
  constexpr int most_channels = 32 * vector;
  constexpr int64_t most_staged_bytes = 26 << 10;  // which leaves most of an SM's memory to its L1
  constexpr int64_t most_items = 1 << 11;          // so that a few large outputs still fill the GPU
  const int64_t bins = int64_t{job.height} * job.width;
  const MapStrides& to = job.out_strides;
  int64_t channels = std::clamp<int64_t>(most_items / bins * vector, vector, most_channels);
  Store store = Store::elements;
  if (channels_last && has_vectors(job.out, job.out_dtype, to)) {
    store = Store::vectors;
  } else if (const int64_t fitting = most_staged_bytes / (bins * size_of(job.out_dtype));
             channels_last && fitting >= vector && to.column == 1 && to.row == job.width &&
             to.channel == bins && to.image % vector == 0 && is_aligned(job.out, job.out_dtype)) {
    store = Store::transposed;
    channels = std::min(channels, fitting);
  }
  // A power of two of vectors keeps a warp's loads on whole cache lines.
  int tile = vector;
  while (2 * tile <= channels && tile < job.channels) tile *= 2;
  return {tile, ceil_div(job.channels, tile), store};
}

template <DType From>
void launch_for(const Context& context, const RoiAlignJob& job) {
  const bool channels_last =
      job.channels % vector == 0 &&
      std::all_of(job.levels, job.levels + job.level_count, [&](const RoiLevel& level) {
        return has_vectors(level.data, job.dtype, level.strides);
      });
  const Tiling tiling = tiling_for(job, channels_last);
  const int results =
      std::min<int>(tiling.channels, round_up(job.channels, vector)) * job.height * job.width;
  // As few warps as need no more rounds.
  const int rounds = ceil_div(results / vector, most_threads);
  const Geometry geometry{.blocks = int64_t{job.count} * tiling.parts,
                          .threads = round_up(ceil_div(results / vector, rounds), 32),
                          .shared_bytes = tiling.store == Store::transposed
                                              ? results * int(size_of(job.out_dtype))
                                              : 0};
  if (channels_last) return launch<roi_align_kernel<From, true>>(context, geometry, job, tiling);
  launch<roi_align_kernel<From, false>>(context, geometry, job, tiling);
}

}  // namespace

void roi_align(const Context& context, const RoiAlignJob& job) {
  switch (job.dtype) {
    case DType::float32: return launch_for<DType::float32>(context, job);
    case DType::float16: return launch_for<DType::float16>(context, job);
    case DType::bfloat16: return launch_for<DType::bfloat16>(context, job);
    default: return launch_for<DType::int8>(context, job);
  }
}

}  // namespace sievelet::cuda

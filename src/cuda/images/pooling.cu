// Max pooling, and the mean of each channel.
#include <bit>

#include "cuda/common/launch.hpp"
#include "cuda/common/pieces.cuh"
#include "cuda/images/kernels.hpp"
#include "cuda/rowwise/pass.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;

/// The largest of each of a word's elements so far.
template <DType Type>
class Maxima {
 public:
  SIEVELET_DEVICE void include(uint32_t bits) {
    if constexpr (is_byte(Type)) {
      // Pairs of 16 bits compare in one instruction, and the high byte of each decides.
      best_ = pair_max(best_, bits);
      of_low_bytes_ = pair_max(of_low_bytes_, bits << 8);
    } else if constexpr (Type == DType::float16) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(best_) : "r"(bits));
    } else if constexpr (Type == DType::bfloat16) {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(best_) : "r"(bits));
    } else {
      best_ = word(larger(__uint_as_float(best_), __uint_as_float(bits)));
    }
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t bits() const {
    return is_byte(Type) ? __byte_perm(best_, of_low_bytes_, 0x3715) : best_;
  }

 private:
  static constexpr uint32_t lowest = Type == DType::uint8      ? 0
                                     : Type == DType::int8     ? 0x80008000
                                     : Type == DType::float16  ? 0xFC00FC00
                                     : Type == DType::bfloat16 ? 0xFF80FF80
                                                               : 0xFF800000;

  static SIEVELET_DEVICE uint32_t pair_max(uint32_t a, uint32_t b) {
    return Type == DType::int8 ? __vmaxs2(a, b) : __vmaxu2(a, b);
  }

  uint32_t best_ = lowest;
  uint32_t of_low_bytes_ = lowest;
};

/// A thread takes 16 bytes of a result's channels with `Vectors`, and otherwise one channel.
template <DType Type, bool Vectors>
SIEVELET_DEVICE void pool_channels(const MaxPool& job, int32_t image, int32_t row, int32_t column,
                                   uint32_t part) {
  using Element = Unsigned<size_of(Type)>;
  const int64_t channel = int64_t{part} * (Vectors ? 16 / size_of(Type) : 1);
  const Element* x = static_cast<Element*>(job.x.data) + channel * job.x.channel_stride;
  Maxima<Type> best[4];
  for (int r = 0; r < job.down.size; ++r) {
    const int32_t down = job.down.at(row, r);
    if (!job.down.holds(down)) continue;
    const Element* line = x + job.x.offset(image, down, 0);
#pragma unroll 3
    for (int s = 0; s < job.across.size; ++s) {
      const int32_t along = job.across.at(column, s);
      if (!job.across.holds(along)) continue;
      const Element* from = in_global(line + along * job.x.pixel_stride);
      if constexpr (Vectors) {
        const uint4 words = *reinterpret_cast<const uint4*>(from);
        best[0].include(words.x), best[1].include(words.y);
        best[2].include(words.z), best[3].include(words.w);
      } else {
        best[0].include(*from);
      }
    }
  }
  Element* to = in_global(static_cast<Element*>(job.y.data) + job.y.offset(image, row, column) +
                          channel * job.y.channel_stride);
  if constexpr (Vectors) {
    *reinterpret_cast<uint4*>(to) = {best[0].bits(), best[1].bits(), best[2].bits(),
                                     best[3].bits()};
  } else {
    *to = Element(best[0].bits());
  }
}

/// A block takes `pixels` results, each of which has `parts` threads' worth of channels.
template <bool Vectors>
__global__ void __launch_bounds__(threads)
    max_pool_kernel(const __grid_constant__ MaxPool job, uint32_t parts, uint32_t pixels) {
  const uint32_t first = blockIdx.x * pixels;
  const uint32_t count = min(pixels, job.x.batch * job.down.output * job.across.output - first);
  begin_pass();
  for (uint32_t i = threadIdx.x; i < count * parts; i += threads) {
    const uint32_t pixel = first + i / parts;
    const uint32_t line = pixel / job.across.output;
    with_dtype<DType::int8, DType::uint8, DType::float16, DType::bfloat16, DType::float32>(
        job.x.dtype, [&](auto type) {
          pool_channels<decltype(type)::value, Vectors>(job, line / job.down.output,
                                                        line % job.down.output,
                                                        pixel % job.across.output, i % parts);
        });
  }
}

/// A block sums `lanes` pieces of channels of one image. Its other threads share the pixels.
__global__ void __launch_bounds__(threads)
    average_kernel(const __grid_constant__ AveragePool job, int lanes, bool aligned) {
  __shared__ float partial[threads * piece];
  const Images& x = job.x;
  const int width = lanes * piece;
  const uint32_t blocks_in_image = ceil_div(x.channels, width);
  const int32_t image = blockIdx.x / blocks_in_image;
  const int32_t first = blockIdx.x % blocks_in_image * width;
  const int32_t channel = first + threadIdx.x % lanes * piece;
  const int count = min(piece, x.channels - channel);
  const uint32_t pixels = count > 0 ? job.height * job.width : 0;
  const Source source{.data = x.data, .column_stride = x.channel_stride, .aligned = aligned};
  Piece sums = {};
  begin_pass();
  with_size(x.dtype, [&](auto size) {
#pragma unroll 2
    for (uint32_t pixel = threadIdx.x / lanes; pixel < pixels; pixel += threads / lanes) {
      const int64_t offset = x.offset(image, pixel / job.width, pixel % job.width);
      Piece values = {};
      fetch<decltype(size)::value>(source, offset + channel * x.channel_stride, count, values);
      decode<1>(x.dtype, values);
#pragma unroll
      for (int i = 0; i < piece; ++i) sums[i] += values[i];
    }
  });
#pragma unroll
  for (int i = 0; i < piece; ++i) partial[threadIdx.x * piece + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= width || first + threadIdx.x >= x.channels) return;
  float sum = 0;
#pragma unroll 8
  for (int at = threadIdx.x; at < threads * piece; at += width) sum += partial[at];
  job.publish(image, first + threadIdx.x, sum);
}

}  // namespace

void max_pool(const Context& context, const MaxPool& job) {
  const int64_t bytes = int64_t{job.x.channels} * size_of(job.x.dtype);
  const bool vectors = bytes % 16 == 0 && job.x.is_aligned(16) && job.y.is_aligned(16);
  const auto parts = static_cast<uint32_t>(vectors ? bytes / 16 : job.x.channels);
  const uint32_t pixels = std::max(threads / parts, 1U);
  const int64_t results = int64_t{job.x.batch} * job.down.output * job.across.output;
  const Geometry geometry{ceil_div(results, pixels), threads};
  if (vectors) return launch<max_pool_kernel<true>>(context, geometry, job, parts, pixels);
  launch<max_pool_kernel<false>>(context, geometry, job, parts, pixels);
}

void average_pool(const Context& context, const AveragePool& job) {
  const Images& x = job.x;
  // Small images leave the threads to the channels, and large ones to the pixels.
  const auto pixels = static_cast<uint64_t>(job.height) * job.width;
  const int lanes = static_cast<int>(std::clamp<uint64_t>(2048 / std::bit_ceil(pixels), 2, 32));
  const int64_t blocks = int64_t{x.batch} * ceil_div(x.channels, lanes * piece);
  launch<average_kernel>(context, {blocks, threads}, job, lanes,
                         x.is_aligned(is_byte(x.dtype) ? piece : 16));
}

}  // namespace sievelet::cuda

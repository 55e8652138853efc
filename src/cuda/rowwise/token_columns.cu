// Dynamic quantization of feature-major activations, where each token is a column.
//
// A block has a few neighbouring tokens, and a thread takes runs of one token's column. Loads are
// single elements, so rows may start anywhere, and a run is ready to be stored in either layout.
#include <algorithm>

#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/quantizer.cuh"
#include "device/facts.hpp"

namespace sievelet::cuda {
namespace {

constexpr int most_threads = 512;
constexpr int run = 2 * piece;

template <DType X>
struct TokenColumn {
  const uint8_t* data;
  int64_t row_bytes;
  int depth;

  /// Past the end of the column it repeats the last value.
  SIEVELET_DEVICE void load(int first, Piece (&values)[2]) const {
    const uint8_t* from = data + first * row_bytes;
    const auto load_all = [&](auto goes_on) {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        values[i / piece][i % piece] = load_as(in_global(from), X, 0);
        if (goes_on(i)) from += row_bytes;
      }
    };
    if (depth - first >= run) return load_all([](int) { return true; });
    load_all([&](int i) { return i + 1 < depth - first; });
  }
};

/// A block has `1 << shift` tokens.
template <DType X>
__global__ void __launch_bounds__(most_threads, 2)
    quantize_columns_kernel(const TokenQuantization job, int shift) {
  __shared__ uint32_t reaches[32];
  const Activations& x = job.from;
  const int mine = threadIdx.x & ((1 << shift) - 1);
  const uint32_t token = (blockIdx.x << shift) + mine;
  const int64_t matrix = token / x.columns;
  const int64_t within = token % x.columns;
  const TokenColumn<X> column{x.data + matrix * x.matrix_bytes + within * size_of(X), x.row_bytes,
                              matrix < x.batch ? x.rows : 0};
  const auto for_each_run = [&](auto body) {
#pragma unroll 1
    for (uint32_t first = (threadIdx.x >> shift) * run; first < column.depth;
         first += (blockDim.x >> shift) * run) {
      Piece values[2];
      column.load(first, values);
      body(first, values);
    }
  };
  if (threadIdx.x < 32) reaches[threadIdx.x] = 0;
  __syncthreads();
  begin_pass();

  float most = 0;
  for_each_run([&](int, const Piece(&values)[2]) {
#pragma unroll
    for (int i = 0; i < run; ++i) most = larger(most, magnitude(values[i / piece][i % piece]));
  });
  atomicMax(&reaches[mine], as_reach(most));
  __syncthreads();

  const Quantizer quantizer(reaches[mine]);
  if (threadIdx.x == mine && column.depth > 0) job.scales[token] = quantizer.scale;
  uint8_t* to = job.to + matrix * job.matrix_bytes + within * (job.transposes ? job.row_bytes : 1);
  for_each_run([&](int first, Piece(&values)[2]) {
    quantizer.apply(values[0]);
    quantizer.apply(values[1]);
    const float4 bytes = {values[0][0], values[0][1], values[1][0], values[1][1]};
    if (job.transposes) {
      *reinterpret_cast<float4*>(to + first) = bytes;
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + half * piece;
      put_strided<1>(to, row * job.row_bytes, job.row_bytes, column.depth - row, values[half]);
    }
  });
}

template <DType X>
void quantize_floats(const Context& context, const TokenQuantization& job) {
  // A warp's worth of tokens reads whole sectors; fewer fill the device when tokens are few.
  const int64_t tokens = int64_t{job.from.batch} * job.from.columns;
  int shift = 5;
  while (shift > 2 && tokens >> shift < facts_of(context.device).sms) --shift;
  const int64_t runs = int64_t{ceil_div(job.from.rows, run)} << shift;
  const auto threads = static_cast<int>(std::min<int64_t>(round_up(runs, 32), most_threads));
  launch<quantize_columns_kernel<X>>(context, {ceil_div(tokens, 1 << shift), threads}, job, shift);
}

}  // namespace

void quantize_columns(const Context& context, const TokenQuantization& job) {
  if (job.from.dtype == DType::float16) return quantize_floats<DType::float16>(context, job);
  if (job.from.dtype == DType::bfloat16) return quantize_floats<DType::bfloat16>(context, job);
  quantize_floats<DType::float32>(context, job);
}

}  // namespace sievelet::cuda

// Passes over each token's row: dynamic quantization for the kernels that read x feature-major, and
// the sums that zero points need.
//
// Quantizing reads a row twice, the second time from the cache, so memory sees one pass.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/quantizer.cuh"
#include "device/facts.hpp"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;

/// Tokens in a block that transposes: it writes whole 32-byte sectors.
constexpr int transposed_tokens = 32;

/// One row of floats.
template <DType X>
struct TokenRow {
  const uint8_t* data;
  int depth;

  /// Past the end of the row it repeats the last value.
  SIEVELET_DEVICE void load(int column, Piece& values) const {
    constexpr int size = size_of(X);
    if (column + piece <= depth) {
      fetch_aligned<size>(data, column, values);
    } else {
      fetch_strided<size>(data, column, 1, depth - column, values);
    }
    decode<X>(values);
  }

  /// The largest magnitude among a warp's pieces.
  [[nodiscard]] SIEVELET_DEVICE uint32_t reach() const {
    constexpr int size = size_of(X);
    float most = 0;
    const auto include = [&](const Piece& values) {
#pragma unroll
      for (const float value : values) most = larger(most, magnitude(value));
    };
    Piece values;
    int column = lane_index() * piece;
#pragma unroll 4
    for (; column + piece <= depth; column += 32 * piece) {
      fetch_aligned<size>(data, column, values);
      decode<X>(values);
      include(values);
    }
    if (column < depth) load(column, values), include(values);
    return __reduce_max_sync(all_lanes, as_reach(most));
  }
};

/// A warp for each token. Blocks that share tokens each find their scales, and split the rest.
template <DType X>
__global__ void __launch_bounds__(32 * transposed_tokens)
    quantize_transposing_kernel(const TokenQuantization job, int parts) {
  constexpr int span_pieces = 4;
  constexpr int span = span_pieces * 32 * piece;
  // The second half of the tokens is shifted, into other banks.
  __shared__ __align__(8) uint8_t tile[transposed_tokens][span + 16];
  const int warp = warp_index();
  const int first_token = blockIdx.x / parts * transposed_tokens;
  const int token = first_token + warp;
  const TokenRow<X> row{job.from.data + token * job.from.row_bytes,
                        token < job.from.rows ? job.from.columns : 0};
  begin_pass();

  const Quantizer quantizer(row.reach());
  if (lane_index() == 0 && row.depth > 0 && blockIdx.x % parts == 0) {
    job.scales[token] = quantizer.scale;
  }
  for (int64_t first = blockIdx.x % parts * span; first < job.from.columns; first += parts * span) {
    Piece pieces[span_pieces] = {};
    const auto column_of = [&](int i) { return first + (32 * i + lane_index()) * piece; };
    if (first + span <= row.depth) {  // all loads go first, so that they are in flight together
#pragma unroll
      for (int i = 0; i < span_pieces; ++i)
        fetch_aligned<size_of(X)>(row.data, column_of(i), pieces[i]);
#pragma unroll
      for (Piece& values : pieces) decode<X>(values);
    } else {
#pragma unroll
      for (int i = 0; i < span_pieces; ++i) {
        if (column_of(i) < row.depth) row.load(column_of(i), pieces[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < span_pieces; ++i) {
      quantizer.apply(pieces[i]);
      reinterpret_cast<float2&>(tile[warp][column_of(i) - first + (warp & 16)]) = {pieces[i][0],
                                                                                   pieces[i][1]};
    }
    __syncthreads();
    // Two neighbouring lanes write the halves of a sector.
    const int half = threadIdx.x % 2 * 16;
#pragma unroll
    for (int along = threadIdx.x / 2; along < span; along += span / 2) {
      if (first + along >= job.from.columns || first_token + half >= job.from.rows) break;
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        words[i / 4] |= uint32_t{tile[half + i][along + half]} << i % 4 * 8;
      *reinterpret_cast<uint4*>(job.to + (first + along) * job.row_bytes + first_token + half) = {
          words[0], words[1], words[2], words[3]};
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(threads) sum_rows_kernel(const Activations x, int32_t* sums) {
  const int token = blockIdx.x * (threads / 32) + warp_index();
  begin_pass();
  if (token >= x.rows) return;
  const uint8_t* row = x.data + token * x.row_bytes;
  // Signed bytes are summed with 128 added to each.
  const uint32_t flip = x.dtype == DType::int8 ? 0x80808080 : 0;
  uint32_t sum = 0;
#pragma unroll 4
  for (int chunk = lane_index(); chunk < x.columns / 16; chunk += 32) {
    const uint4 words = reinterpret_cast<const uint4*>(row)[chunk];
    for (const uint32_t four : {words.x, words.y, words.z, words.w}) {
      sum = __dp4a(four ^ flip, 0x01010101U, sum);
    }
  }
  const int tail = x.columns / 16 * 16 + lane_index();
  if (tail < x.columns) sum += row[tail] ^ (flip & 0xFF);
  sum = __reduce_add_sync(all_lanes, sum);
  if (lane_index() == 0) sums[token] = sum - (flip & 0xFF) * x.columns;
}

template <DType X>
void quantize_floats(const Context& context, const TokenQuantization& job) {
  const int sms = facts_of(context.device).sms;
  const int groups = ceil_div(job.from.rows, transposed_tokens);
  const int parts = std::clamp(sms / groups, 1, ceil_div(job.from.columns, 1024));
  launch<quantize_transposing_kernel<X>>(context, {int64_t{groups} * parts, 32 * transposed_tokens},
                                         job, parts);
}

}  // namespace

void quantize_tokens(const Context& context, const TokenQuantization& job) {
  if (job.from.dtype == DType::float16) return quantize_floats<DType::float16>(context, job);
  if (job.from.dtype == DType::bfloat16) return quantize_floats<DType::bfloat16>(context, job);
  quantize_floats<DType::float32>(context, job);
}

void sum_rows(const Context& context, const Activations& x, int32_t* sums) {
  launch<sum_rows_kernel>(context, {ceil_div(x.rows, threads / 32), threads}, x, sums);
}

}  // namespace sievelet::cuda

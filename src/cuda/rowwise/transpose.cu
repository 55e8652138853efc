// Token-major activations to feature-major ones, or back, through a tile in shared memory.
#include "cuda/common/launch.hpp"
#include "cuda/common/pieces.cuh"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;

/// A tile is 128 bytes either way, so that reads and writes are both whole lines.
template <int Size>
constexpr int side = 128 / Size;

template <int Size>
__global__ void __launch_bounds__(threads) transpose_kernel(const Transposition job, bool aligned) {
  using Element = Unsigned<Size>;
  constexpr int per_chunk = 16 / Size;
  constexpr int turns = side<Size> * 8 / threads;
  union Chunk {
    uint4 words;
    Element elements[per_chunk];
  };
  // A row's chunks are permuted by which chunk of the output it belongs to, against bank conflicts.
  __shared__ Chunk tile[side<Size>][8];

  const Activations& from = job.from;
  const uint32_t across = ceil_div(from.columns, side<Size>);
  const uint32_t down = ceil_div(from.rows, side<Size>);
  const int first_column = blockIdx.x % across * side<Size>;
  const int first_row = blockIdx.x / across % down * side<Size>;
  const int matrix = blockIdx.x / across / down;
  const int chunk = threadIdx.x % 8;
  begin_pass();

  Chunk loaded[turns] = {};
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int row = first_row + turn * threads / 8 + threadIdx.x / 8;
    const int column = first_column + chunk * per_chunk;
    const auto* source = reinterpret_cast<const Element*>(from.data + matrix * from.matrix_bytes +
                                                          row * from.row_bytes) +
                         column;
    if (row >= from.rows) continue;
    if (aligned && column + per_chunk <= from.columns) {
      loaded[turn].words = *reinterpret_cast<const uint4*>(source);
      continue;
    }
#pragma unroll
    for (int i = 0; i < per_chunk; ++i) {
      if (column + i < from.columns) loaded[turn].elements[i] = source[i];
    }
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int row = turn * threads / 8 + threadIdx.x / 8;
    tile[row][chunk ^ row / per_chunk].words = loaded[turn].words;
  }
  __syncthreads();

  if (first_row + chunk * per_chunk >= from.rows) return;
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int column = turn * threads / 8 + threadIdx.x / 8;
    if (first_column + column >= from.columns) break;
    Chunk out;
#pragma unroll
    for (int i = 0; i < per_chunk; ++i) {
      out.elements[i] =
          tile[chunk * per_chunk + i][column / per_chunk ^ chunk].elements[column % per_chunk];
    }
    uint8_t* row = job.to + matrix * job.matrix_bytes + (first_column + column) * job.row_bytes;
    reinterpret_cast<uint4*>(row + int64_t{first_row} * Size)[chunk] = out.words;
  }
}

template <int Size>
void transpose_elements(const Context& context, const Transposition& job) {
  const Activations& from = job.from;
  const bool aligned =
      (reinterpret_cast<uintptr_t>(from.data) | from.row_bytes | from.matrix_bytes) % 16 == 0;
  const int64_t blocks =
      int64_t{from.batch} * ceil_div(from.rows, side<Size>) * ceil_div(from.columns, side<Size>);
  launch<transpose_kernel<Size>>(context, {blocks, threads}, job, aligned);
}

}  // namespace

void transpose(const Context& context, const Transposition& job) {
  if (is_byte(job.from.dtype)) return transpose_elements<1>(context, job);
  if (is_half(job.from.dtype)) return transpose_elements<2>(context, job);
  transpose_elements<4>(context, job);
}

}  // namespace sievelet::cuda

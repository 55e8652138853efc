// A program on its own: quantizing, converting, or finishing sums that a product left behind.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/rowwise/pass.cuh"
#include "cuda/rowwise/realign.hpp"

namespace sievelet::cuda {
namespace {

constexpr int threads = 256;

/// A block covers `1 << shift` pieces of as many rows as that leaves threads for.
__global__ void __launch_bounds__(threads, 4)
    elementwise_kernel(const __grid_constant__ Program program,
                       const __grid_constant__ Partials partials, int shift) {
  const uint32_t blocks_across = ceil_div(uint32_t(program.columns), piece << shift);
  const int row = blockIdx.x / blocks_across * (threads >> shift) + (threadIdx.x >> shift);
  const int column =
      ((blockIdx.x % blocks_across << shift) + (threadIdx.x & ((1 << shift) - 1))) * piece;
  begin_pass();
  finish<1, true>(program, {row, 1, program.rows, column}, [&](int pass, Piece& values) {
    fill(values, 0);
    if (partials.splits == 0) return;
    const int64_t offset =
        program.offset(partials.sums, row, column) + (pass == gate_pass ? partials.gate_offset : 0);
#pragma unroll 2
    for (int split = 0; split < partials.splits; ++split) {
      Piece part;
      fetch<4>(partials.sums, offset + split * partials.split_stride,
               min(piece, program.columns - column), part);
#pragma unroll
      for (int i = 0; i < piece; ++i) {
        values[i] = add_sums(values[i], part[i], partials.sums.dtype == DType::int32);
      }
    }
  });
}

}  // namespace

void elementwise(const Context& context, const Program& program, const Partials& partials) {
  if (partials.splits == 0 && realign_rows(context, program)) return;
  // A warp's width of pieces wastes few threads at a row's end; a flat array takes whole blocks.
  const int widest = program.rows < threads / 32 ? threads : 32;
  int shift = 0;
  while (1 << shift < widest && piece << shift < program.columns) ++shift;
  const int64_t blocks = int64_t{ceil_div(program.rows, threads >> shift)} *
                         ceil_div(int64_t{program.columns}, piece << shift);
  launch<elementwise_kernel>(context, {blocks, threads}, program, partials, shift);
}

}  // namespace sievelet::cuda

// The persistent kernels' epilogue for programs that have no fused one.
#pragma once

#include "cuda/common/program_argument.cuh"
#include "cuda/gemm/dense_tile.cuh"
#include "cuda/gemm/sm90_kernel.cuh"

namespace sievelet::cuda {

/// Runs any program, on ping-pong tiles, so that the tensor cores work meanwhile.
struct InterpretedDenseEpilogue : EpilogueDefaults {
  using ProgramCopy = ProgramArgument<false>;
  using Params = Nothing;
  const Program& program;

  SIEVELET_DEVICE InterpretedDenseEpilogue(const Sm90Block& block, const Params&)
      : program(block.program) {}

  SIEVELET_DEVICE Nothing prepare(const DenseTile& tile, int warp) const {
    prefetch_operands(program, {tile.token + warp % 4 * 32, 32, tile.column, tile.columns});
    return {};
  }

  SIEVELET_DEVICE void finish(const DenseTile& tile, int warp, const Accumulators& acc,
                              Nothing) const {
    const int row = tile.token + warp % 4 * 32 + DenseAccLayout::first_row();
#pragma unroll 1
    for (int chunk = 0; chunk < tile.chunks(); ++chunk) {
      const Place place{row, 8, program.rows, tile.column_of(chunk)};
      cuda::finish<4, true>(program, place, [&](int pass, float(&values)[4 * piece]) {
        with_constant<4>(DenseTile::chunk_for(pass, chunk), [&](auto constant) {
          constexpr int at = decltype(constant)::value;
#pragma unroll
          for (int i = 0; i < 4 * piece; ++i) {
            // A thread's rows come from the two products in turn.
            const int r = i / piece;
            const int value = (2 * at + r / 2) * piece + i % piece;
            values[i] = distinct_copy<at>(acc[r % 2 * 64 + DenseAccLayout::accumulator(value)]);
          }
        });
      });
    }
  }
};

}  // namespace sievelet::cuda

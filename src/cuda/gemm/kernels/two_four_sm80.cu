// The 2:4 product with `cp.async` and `mma.sp`.
#include "cuda/gemm/sm80_kernel.cuh"
#include "cuda/gemm/two_four_fragments.cuh"
#include "cuda/kernels.hpp"

namespace sievelet::cuda {
namespace {

/// Until it is arranged, a chunk's accumulators are [16 features][8 tokens][4].
struct TwoFourWarp {
  using Format = TwoFourLayout;

  template <class Body>
  static SIEVELET_DEVICE void with_type(const Product& product, Body body) {
    with_two_four_type(product, body);
  }

  template <DType X, int Slabs>
  static SIEVELET_DEVICE void multiply(sm80::Sums<Slabs>& sums, uint32_t x, uint32_t w, int half) {
    constexpr int thread_bytes = two_four::position_bytes(X);
    const int lane = lane_index();
    const auto block_of = [w](int i) { return w + i / 2 * two_four::block_bytes(X); };
    uint2 positions[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int thread = (2 * half + i % 2) * 32 + lane;
      positions[i] =
          two_four_positions<X>(block_of(i) + two_four::value_bytes + thread * thread_bytes);
    }
    for_constants<2>([&](auto constant) {
      constexpr int step = decltype(constant)::value;
      uint32_t weights[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = (2 * half + i % 2) * 16 + lane % 16;
        load_matrices(weights[i],
                      block_of(i) + (2 * step + lane / 16) * two_four::column_bytes + row * 16);
      }
#pragma unroll
      for (int group = 0; group < 2 * Slabs; ++group) {
        uint32_t tokens[4];
        load_matrices(tokens, x + swizzled(group * 8 + lane % 8, 4 * step + lane / 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mma_sparse<X, is_half(X) ? step : 0>(sums[group / 2][i / 2][i % 2 * 2 + group % 2],
                                               weights[i], tokens,
                                               step == 0 ? positions[i].x : positions[i].y);
        }
      }
    });
  }

  template <int Slabs>
  static SIEVELET_DEVICE void arrange(sm80::Sums<Slabs>& sums, uint32_t memory) {
    using Transposer = AccumulatorTransposer<chunk_features>;
    const Transposer transposer{memory + warp_index() * 16 * Transposer::row_bytes};
    __syncthreads();  // it takes the place of the stages
#pragma unroll
    for (int i = 0; i < 2 * Slabs; ++i) {
      auto& chunk = sums[i / 2][i % 2];
#pragma unroll
      for (int j = 0; j < 4; ++j) transposer.write(j % 2 * 8, j / 2 * 16, chunk[j]);
      __syncwarp();
      transposer.read(0, 0, &chunk[0][0]);
      __syncwarp();
    }
  }
};

}  // namespace

void two_four_sm80(const Context& context, const Product& product, const Program& program) {
  sm80::launch_tiles<TwoFourWarp>(context, product, program);
}

}  // namespace sievelet::cuda

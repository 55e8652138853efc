// The 2:4 product on Hopper, for shapes with few tiles: few tokens, or a long K.
#include "cuda/gemm/cluster_kernel.cuh"
#include "cuda/gemm/mainloop/two_four_sm90.cuh"
#include "cuda/kernels.hpp"

namespace sievelet::cuda {
namespace {

struct TwoFourShare {
  using Format = TwoFourLayout;

  template <int Features>
  static SIEVELET_DEVICE void multiply(const cluster::Block<Format>& block, int warp) {
    uint32_t sums[Features / 2] = {};
    with_two_four_type(block.product, [&](auto x_type) {
      block.multiply_share<TwoFourMainloop::steps_in_flight>(
          warp, sums, [&](uint32_t tokens, uint32_t weights) {
            multiply_two_four<decltype(x_type)::value, 64, Features / blocks::features>(
                sums, tokens, weights);
          });
    });
    const AccumulatorTransposer<Features> transposer{block.memory};
    const int rows = block.tile.rows(block.program);
#pragma unroll
    for (int i = 0; i < Features / 2; i += 4) {
      const int token = warp / 4 * 64 + i % 32 * 2;
      if (token < rows)
        transposer.write(token, i / 32 * blocks::features + warp % 4 * 16, sums + i);
    }
    synchronize_consumers(block.consumers);
    if (16 * warp < rows) {
#pragma unroll
      for (int i = 0; i < Features / 2; i += DenseAccLayout::chunk_values) {
        transposer.read(16 * warp, 2 * i, sums + i);
      }
    }
    synchronize_consumers(block.consumers);
    cluster::Exchange<Format>{block, warp}.deal_out(sums);
  }
};

}  // namespace

void two_four_cluster(const Context& context, const Product& product, const Program& program) {
  cluster::launch_shares<TwoFourShare>(context, product, program);
}

}  // namespace sievelet::cuda

// Convolution on Hopper with the direct epilogue.
//
// Both consumer warpgroups share every tile, which has 64 or 128 features. Two blocks fit an SM, so
// one multiplies while the other finishes, and four warps to a scheduler hide each other's waits.
#include "cuda/common/program_argument.cuh"
#include "cuda/gemm/epilogue/conv_direct.cuh"
#include "cuda/gemm/mainloop/conv_sm90.cuh"

namespace sievelet::cuda {
namespace {

template <int Features>
__global__ void __launch_bounds__(sm90_threads, 2)
    conv_direct_kernel(const __grid_constant__ ConvLoads loads,
                       const __grid_constant__ typename DirectEpilogue<Features>::Params ops,
                       const __grid_constant__ Product product,
                       const __grid_constant__ ProgramArgument<true> program) {
  const ConvMainloop<false> mainloop{product, loads};
  const Sm90Block block{product, *program, shared_base(), loads.stage_bytes, false};
  mainloop.prefetch();
  if (threadIdx.x == 64) block.pipeline().initialize(1, 8 * mainloop.sharers());
  if (threadIdx.x < 128) publish_barriers();
  __syncthreads();
  if (mainloop.sharers() > 1) cluster_sync();
  let_next_kernel_start();

  const int warp = warp_index() - producer_warps;
  if (warp < 0) {
    shrink_registers<32>();
    if (warp + producer_warps < 2) mainloop.produce(block.pipeline(), warp + producer_warps);
  } else {
    grow_registers<104>();
    DirectEpilogue<Features> epilogue(*program, ops, block.epilogue_storage());
    Pipeline pipeline = block.pipeline();
    Pipeline slabs = mainloop.slab_ring();
    for (TileScheduler tiles(mainloop); tiles.advance();) {
      const DenseTile tile = mainloop.part_of(tiles.tile(), warp / 4);
      if (tiles.turn() == 0) mainloop.begin(warp);
      typename DirectEpilogue<Features>::Sums acc;
      epilogue.begin(tile, warp, acc);
      fence_operand(acc);
      mainloop.consume(
          pipeline, slabs, tile, warp, acc, [] {}, [] {});
      epilogue.finish(tile, warp, acc);
    }
  }
}

template <int Features>
void launch_direct(const Context& context, const ConvLoads& loads, const Product& product,
                   const Program& program) {
  const Plan& plan = product.plan;
  launch<conv_direct_kernel<Features>>(
      context, {plan.blocks, sm90_threads, plan.shared_bytes, plan.cluster}, loads,
      typename DirectEpilogue<Features>::Params(program), product, ProgramArgument<true>(program));
}

}  // namespace

void conv_sm90_direct(const Context& context, const ConvLoads& loads, const Product& product,
                      const Program& program) {
  const auto launcher = product.plan.tile_features == 64 ? launch_direct<64> : launch_direct<128>;
  launcher(context, loads, product, program);
}

}  // namespace sievelet::cuda

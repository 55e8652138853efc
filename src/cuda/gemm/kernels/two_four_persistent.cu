// The 2:4 product on Hopper, for shapes with many tiles.
#include "cuda/gemm/epilogue/pair_fragment.cuh"
#include "cuda/gemm/mainloop/two_four_sm90.cuh"
#include "cuda/gemm/persistent_launch.cuh"
#include "cuda/kernels.hpp"
#include "plan/cluster_tiles.hpp"

namespace sievelet::cuda {

void two_four_persistent(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  if (!has_dense_fused_epilogue(program)) {  // the interpreter needs the accumulators transposed
    Product whole_k = product;
    whole_k.plan =
        cluster_plan(facts_of(context.device), product.layout,
                     block_tiles(product.layout, product.x.rows, product.fused_gate, 128, 128), 1);
    return two_four_cluster(context, whole_k, program);
  }
  const persistent::Raster raster(product.layout, product.x.rows, product.fused_gate,
                                  plan.tile_features, plan.cluster, static_cast<int>(plan.blocks));
  const auto stores = boxes_for(context, program, raster);
  launch_tiles<TwoFourMainloop, StagedEpilogue<PairFragment>>(context, product, program, raster,
                                                              stores, stores.storage_bytes());
}

}  // namespace sievelet::cuda

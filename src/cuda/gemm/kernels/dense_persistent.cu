// The dense int8 product on Hopper, for shapes with many tiles.
#include "cuda/gemm/epilogue/dense_interpreted.cuh"
#include "cuda/gemm/mainloop/dense_sm90.cuh"
#include "cuda/gemm/persistent_launch.cuh"
#include "cuda/kernels.hpp"
#include "device/facts.hpp"

namespace sievelet::cuda {

void dense_persistent(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const auto raster_of = [&](int features, int64_t sms) {
    return persistent::Raster(product.layout, product.x.rows, product.fused_gate, features,
                              plan.cluster, static_cast<int>(sms));
  };
  if (!has_dense_fused_epilogue(program)) {
    return launch_tiles<DenseMainloop<true, true>, InterpretedDenseEpilogue>(
        context, product, program,
        raster_of(persistent::ping_pong_features, facts_of(context.device).sms), {}, 0);
  }
  const persistent::Raster raster = raster_of(plan.tile_features, plan.blocks);
  const auto stores = boxes_for(context, program, raster);
  const auto launcher = raster.wants_ping_pong()
                            ? launch_tiles<DenseMainloop<true>, StagedDenseEpilogue>
                            : launch_tiles<DenseMainloop<false>, StagedDenseEpilogue>;
  launcher(context, product, program, raster, stores, stores.storage_bytes());
}

}  // namespace sievelet::cuda

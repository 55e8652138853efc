// Convolution on Hopper.
#include "cuda/common/im2col_map.hpp"
#include "cuda/gemm/epilogue/conv_direct.cuh"
#include "cuda/gemm/mainloop/conv_sm90.cuh"
#include "cuda/gemm/persistent_launch.cuh"
#include "cuda/images/kernels.hpp"

namespace sievelet::cuda {
namespace {

constexpr int most_stages = 16;

/// Shares out the memory that the epilogue leaves. False if two stages and two slabs do not fit.
bool divide_memory(const Layout& layout, int epilogue_bytes, Plan& plan, ConvLoads& loads) {
  const Slabs& slabs = loads.slabs;
  const int steps = layout.depth_tiles();
  const int features = std::min(plan.tile_features, round_up(layout.features, blocks::features));
  loads.stage_bytes = features * depth_tile;
  const int room =
      plan.shared_bytes - barrier_bytes - round_up(epilogue_bytes, 1024) - slabs.extra_bytes();
  const auto fit = [&](int stages, int count) {
    return std::max(stages, count) <= most_stages &&
           stages * loads.stage_bytes + count * slabs.bytes <= room;
  };
  int stages = round_up(3, steps);
  int count = 2;
  // Weights that serve all of a block's tiles are loaded once, if they fit.
  const bool keeps_weights = plan.blocks / plan.cluster % plan.feature_tiles == 0 &&
                             plan.tiles > plan.blocks && fit(stages, 3);
  if (!keeps_weights) stages = 2;
  if (!fit(stages, count)) return false;
  // Otherwise both rings reach about equally far along K.
  for (;;) {
    const bool may_add_stage = !keeps_weights && fit(stages + 1, count);
    const bool may_add_slab = fit(stages, count + 1);
    if (!may_add_stage && !may_add_slab) break;
    const bool lacks_stages = (stages - 1) * slabs.in_tile <= (count - 1) * steps;
    ++(may_add_stage && (lacks_stages || !may_add_slab) ? stages : count);
  }
  plan.stages = stages;
  loads.slab_count = count;
  loads.slabs_start = stages * loads.stage_bytes + round_up(epilogue_bytes, 1024);
  loads.tiles_in_ring = stages % steps == 0 ? stages / steps : 0;
  return true;
}

}  // namespace

void conv_sm90(const Context& context, const Product& planned, const Convolution& conv,
               const Program& program) {
  const Plan& plan = planned.plan;
  const DeviceFacts& device = facts_of(context.device);
  const bool fuses = has_dense_fused_epilogue(program);
  const bool is_direct = plan.staging_bytes == 0 && has_direct_epilogue(program);
  const persistent::Raster raster(planned.layout, planned.x.rows, 0,
                                  fuses ? plan.tile_features : persistent::ping_pong_features,
                                  plan.cluster,
                                  is_direct ? static_cast<int>(plan.blocks)
                                  : fuses   ? std::min(static_cast<int>(plan.blocks), device.sms)
                                            : device.sms);
  const Slabs slabs(conv, plan.stage_depth > 1);
  ConvLoads loads{{im2col_map(conv, slabs), raster}, conv, slabs, Divisors(conv), 0, 0, 0, 0};
  Product product = planned;
  product.plan = raster.plan(is_direct ? plan.shared_bytes : device.shared_bytes);
  if (is_direct) {
    divide_memory(product.layout, Slabs::direct_terms_bytes, product.plan, loads);
    return conv_sm90_direct(context, loads, product, program);
  }
  if (!fuses) {
    divide_memory(product.layout, 0, product.plan, loads);
    return conv_sm90_interpreted(context, loads, product, program);
  }
  StagedBoxes stores = boxes_for(context, program, raster);
  if (!divide_memory(product.layout, stores.storage_bytes(), product.plan, loads)) {
    stores = boxes_for(context, program, raster, false);
    divide_memory(product.layout, stores.storage_bytes(), product.plan, loads);
  }
  const auto launcher = raster.wants_ping_pong()
                            ? launch_sm90<ConvMainloop<true>, StagedDenseEpilogue>
                            : launch_sm90<ConvMainloop<false>, StagedDenseEpilogue>;
  launcher(context, loads, stores, product, program);
}

}  // namespace sievelet::cuda

// The dense int8 product on Hopper, for shapes with many tiles.
#include "cuda/gemm/mainloop/dense_sm90.cuh"
#include "cuda/gemm/persistent_launch.cuh"
#include "cuda/kernels.hpp"
#include "device/facts.hpp"

namespace sievelet::cuda {
namespace {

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

}  // namespace

void dense_persistent(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const auto raster_of = [&](int features, int64_t sms) {
    return persistent::Raster(product.layout, product.x.rows, product.fused_gate, features,
                              plan.cluster, static_cast<int>(sms));
  };
  if (!has_dense_shortcut(program)) {
    return launch_tiles<DenseMainloop<true, true>, InterpretedDenseEpilogue>(
        context, product, program,
        raster_of(persistent::ping_pong_features, facts_of(context.device).processors), {}, 0);
  }
  const persistent::Raster raster = raster_of(plan.tile_features, plan.blocks);
  const auto stores = boxes_for(context, program, raster);
  const auto launcher = raster.wants_ping_pong()
                            ? launch_tiles<DenseMainloop<true>, StagedDenseEpilogue>
                            : launch_tiles<DenseMainloop<false>, StagedDenseEpilogue>;
  launcher(context, product, program, raster, stores, stores.storage_bytes());
}

}  // namespace sievelet::cuda

// The dense int8 product on Hopper, for shapes with many tiles.
#include "cuda/common/tile_map.hpp"
#include "cuda/gemm/epilogue/dense_staged.cuh"
#include "cuda/gemm/mainloop/dense_sm90.cuh"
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

/// Whether the TMA can address a matrix of the result's shape, with a map for it if so.
bool map_boxes(const Program& program, const Source& matrix, CUtensorMap& map) {
  const int size = size_of(matrix.dtype);
  const int64_t pitch = matrix.row_stride * size;
  const auto address = reinterpret_cast<int64_t>(matrix.data);
  if (size > 2 || matrix.row_stride < program.columns ||
      (address | pitch | int64_t{program.columns} * size) % 16 != 0) {
    return false;
  }
  map = tile_map({static_cast<const uint8_t*>(matrix.data), matrix.dtype, 1, program.rows,
                  program.columns, pitch, pitch},
                 box_side, box_side * size);
  return true;
}

StagedDenseEpilogue::Params boxes_for(const Program& program, const persistent::Raster& raster,
                                      bool stages) {
  StagedDenseEpilogue::Params params{};
  params.stages_residual = stages && program.shortcut.adds_residual &&
                           map_boxes(program, program.sources[0], params.residual);
  // Bytes would land on the residual of other warps' rows.
  params.stages_result = stages && !(params.stages_residual && program.shortcut.quantizes) &&
                         map_boxes(program, program.out, params.result);
  const int size = params.stages_residual ? 2
                   : params.stages_result ? size_of(program.out.dtype)
                                          : 0;
  params.box_bytes = box_side * box_side * size;
  params.boxes = (raster.wants_ping_pong() ? 2 : 1) * raster.tile_columns / box_side;
  return params;
}

/// The stages get the shared memory that the epilogue leaves.
template <class Mainloop, class Epilogue>
void launch_tiles(const Context& context, Product product, const Program& program,
                  const persistent::Raster& raster, const typename Epilogue::Params& stores,
                  int epilogue_bytes) {
  Plan& plan = product.plan;
  plan = raster.plan(plan.shared_bytes);
  plan.stages = (plan.shared_bytes - epilogue_bytes - barrier_bytes) /
                blocks::stage_bytes(plan.tile_tokens, plan.tile_features);
  launch_sm90<Mainloop, Epilogue>(
      context, {tile_map(product.x, plan.tile_tokens), raster}, stores,
      product, program);
}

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
  const auto stores = boxes_for(program, raster, plan.staging_bytes > 0);
  const auto launcher = raster.wants_ping_pong()
                            ? launch_tiles<DenseMainloop<true>, StagedDenseEpilogue>
                            : launch_tiles<DenseMainloop<false>, StagedDenseEpilogue>;
  launcher(context, product, program, raster, stores, stores.storage_bytes());
}

}  // namespace sievelet::cuda

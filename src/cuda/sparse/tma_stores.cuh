// On Hopper the TMA stores a warp's subtiles, while the warp goes on to its next tile.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/sparse/subtile_writer.cuh"

namespace sievelet::cuda {

SIEVELET_INLINE bool stores_by_tma(const Program& program) {
  return !program.fused.quantizes && !is_ragged(program, program.out);
}

/// The result of a fused epilogue, cut into subtiles of `features` features.
inline CUtensorMap result_map(const Product& product, const Program& program, int features) {
  if (!stores_by_tma(program)) return {};
  const int batch = product.x.batch;
  const int rows = program.rows / batch;
  const int64_t pitch = 2 * (program.rows == 1 ? program.columns : program.out.row_stride);
  const Activations result{static_cast<const uint8_t*>(program.out.data),
                           program.out.dtype,
                           batch,
                           rows,
                           program.columns,
                           pitch,
                           batch == 1 ? pitch : rows * pitch};
  return product.features_are_columns ? tile_map(result, subtile_tokens, 2 * features)
                                      : tile_map(result, features, 2 * subtile_tokens);
}

struct TmaStores {
  static constexpr bool has_own_staging = true;
  uint32_t memory;
  const CUtensorMap& result;

  template <int Count, class Subtiles>
  SIEVELET_DEVICE void write(const Subtiles& subtiles, int first_part, uint32_t place) const {
    fence_async_proxy();
    __syncwarp();
    if (lane_index() != 0) return;
    const bool by_token = subtiles.product.features_are_columns;
    subtiles.template for_each_part<Count>(first_part, place, [&](int part, uint32_t from) {
      const int token = subtiles.tile.token + subtiles.first_token(part);
      const int feature = subtiles.first_feature(part);
      store_box(from, result, by_token ? feature : token, by_token ? token : feature,
                subtiles.tile.matrix);
    });
    commit_boxes();
  }

  /// Returns once the warp's subtiles have left. A warp must call this last, too.
  static SIEVELET_DEVICE void drain() {
    if (lane_index() == 0) wait_for_boxes_to_leave();
    __syncwarp();
  }
};

}  // namespace sievelet::cuda

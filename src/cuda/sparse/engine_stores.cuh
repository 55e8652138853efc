// On Hopper the copy engine stores a warp's patches, while the warp goes on to its next tile.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/sparse/patch_writer.cuh"

namespace sievelet::cuda {

/// The result of a sparse shortcut, cut into patches of `features` features. Bytes need none.
inline CUtensorMap result_map(const Product& product, const Program& program, int features) {
  if (program.shortcut.quantizes) return {};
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
  return product.features_are_columns ? tile_map(result, patch_tokens, 2 * features)
                                      : tile_map(result, features, 2 * patch_tokens);
}

struct EngineStores {
  static constexpr bool has_own_staging = true;
  uint32_t memory;
  const CUtensorMap& result;

  template <int Count, class Patches>
  SIEVELET_DEVICE void store(const Patches& patches, int first_part, uint32_t place) const {
    fence_async_proxy();
    __syncwarp();
    if (lane_index() != 0) return;
    const bool by_token = patches.product.features_are_columns;
    patches.template for_each_part<Count>(first_part, place, [&](int part, uint32_t from) {
      const int token = patches.tile.token + part * patch_tokens;
      store_box(from, result, by_token ? patches.feature : token,
                by_token ? token : patches.feature, patches.tile.matrix);
    });
    commit_boxes();
  }

  /// Returns once the warp's patches have left. A warp must call this last, too.
  static SIEVELET_DEVICE void drain() {
    if (lane_index() == 0) wait_for_boxes_to_leave();
    __syncwarp();
  }
};

}  // namespace sievelet::cuda

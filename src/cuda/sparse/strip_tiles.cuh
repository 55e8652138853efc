#pragma once

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

/// The tiles that a block of the gather kernel takes, one after another, for a whole warp. Finding
/// a tile takes divisions and loads that nothing would hide, so the lanes find 32 at once.
class StripTiles {
 public:
  SIEVELET_DEVICE explicit StripTiles(const Product& product) : product_(product) {}

  /// Goes on to the first tile, or the next. False if there is none.
  SIEVELET_DEVICE bool advance() {
    const auto tiles = static_cast<uint32_t>(product_.plan.tiles);
    const uint32_t index = blockIdx.x + ++turn_ * gridDim.x;
    if (index >= tiles) return false;
    if (turn_ % 32 != 0) return true;
    const SparseTile tile(product_, min(index + lane_index() * gridDim.x, tiles - 1));
    const uint2 strip =
        steps_of(product_, product_.layout.gather(), product_.layout.gather().offsets, tile.across);
    const Share share = tile.share_of(product_, strip.y - strip.x);
    token_ = tile.token;
    matrix_ = tile.matrix;
    feature_ = weight_array<int32_t>(product_, product_.layout.gather().order)[tile.across];
    first_step_ = strip.x + share.begin;
    steps_ = share.size();
    return true;
  }

  [[nodiscard]] SIEVELET_DEVICE int turn() const { return turn_; }
  [[nodiscard]] SIEVELET_DEVICE int feature() const { return current(feature_); }
  [[nodiscard]] SIEVELET_DEVICE uint32_t first_step() const { return current(first_step_); }
  [[nodiscard]] SIEVELET_DEVICE int steps() const { return current(steps_); }

  /// Only its tokens.
  [[nodiscard]] SIEVELET_DEVICE SparseTile tile() const {
    SparseTile tile;
    tile.token = current(token_);
    tile.matrix = current(matrix_);
    return tile;
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE int current(int mine) const {
    return __shfl_sync(all_lanes, mine, turn_ & 31);
  }

  const Product& product_;
  int turn_ = -1;
  // Of this lane's tile.
  int token_ = 0;
  int matrix_ = 0;
  int feature_ = 0;
  uint32_t first_step_ = 0;
  int steps_ = 0;
};

}  // namespace sievelet::cuda

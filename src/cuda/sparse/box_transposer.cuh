// How the band kernel on Hopper takes token-major x. Each box arrives as two squares of 64 tokens
// by 64 columns, and three spare warps transpose those in place before the stage counts as full.
#pragma once

#include "cuda/arch/tma.cuh"
#include "plan/tiles.hpp"

namespace sievelet::cuda {

class BoxTransposer {
 public:
  static constexpr int warps = 3;
  static constexpr int side = 64;

  /// It follows the pipeline from stage to stage.
  SIEVELET_DEVICE explicit BoxTransposer(Pipeline& pipeline) : pipeline_(pipeline) {}

  /// For one thread, before the block synchronises.
  static SIEVELET_DEVICE void initialize(Pipeline pipeline, int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, pipeline.advance()) {
      BoxTransposer(pipeline).landed().initialize(1);
    }
  }

  /// For the loader: the warps' writes to an empty stage must not overtake its next boxes. One
  /// fence here costs less than one in each of their threads.
  static SIEVELET_DEVICE void reclaim_stage() { fence_async_proxy(); }

  /// For the loader: starts on the box at `to`, whose corner in x is `token` and `column`.
  SIEVELET_DEVICE void load(uint32_t to, const CUtensorMap& x, int token, int column,
                            int matrix) const {
    load_box(to, x, column, token, matrix, landed());
    load_box(to + square_bytes, x, column + side, token, matrix, landed());
  }

  /// For the loader: says how many boxes the stage gets. None dismisses the warps.
  SIEVELET_DEVICE void announce(int boxes) const {
    write_word(box_count(), boxes);
    expect_bytes(landed(), boxes * 2 * square_bytes);
  }

  /// A warp's whole work.
  SIEVELET_DEVICE void run(int warp) {
    const uint32_t on_diagonal = kept_in_register(swizzled(lane_index(), lane_index() / 8));
    for (;; pipeline_.advance()) {
      landed().wait(pipeline_.lap());
      const int diagonals = 8 * read_word(box_count());
      if (diagonals == 0) return;
#pragma unroll 1
      for (int i = warp; i < diagonals; i += warps) {
        transpose_diagonal(pipeline_.stage() + i / 8 * bands::box_bytes, on_diagonal, i % 8);
      }
      pipeline_.full().arrive();
    }
  }

 private:
  static constexpr int square_bytes = side * 128;

  /// A square is 8 x 8 matrices, and matrix (i, i ^ d) changes places with (i ^ d, i). So those of
  /// one `d` need no others. `on_diagonal` is this lane's row in the first four for d = 0.
  static SIEVELET_DEVICE void transpose_diagonal(uint32_t box, uint32_t on_diagonal, int d) {
    const auto place = [&](int four, uint32_t moved) {
      return box + four / 2 * square_bytes + (on_diagonal ^ four % 2 * swizzled(32, 4) ^ moved);
    };
    uint32_t matrices[4][4];
#pragma unroll
    for (int four = 0; four < 4; ++four) load_matrices(matrices[four], place(four, d * 16));
    __syncwarp();
#pragma unroll
    for (int four = 0; four < 4; ++four) {
      store_matrices<true>(matrices[four], [&](int, int) { return place(four, d * 1024); });
    }
  }

  // These lie behind the pipeline's barriers.
  [[nodiscard]] SIEVELET_DEVICE Barrier landed() const {
    return {pipeline_.full().address + 16 * bands::most_transposing_stages};
  }
  [[nodiscard]] SIEVELET_DEVICE uint32_t box_count() const { return landed().address + 8; }

  Pipeline& pipeline_;
};

}  // namespace sievelet::cuda

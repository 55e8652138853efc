// What the mainloops of the L2 gather share.
//
// A tile is one strip times up to 256 tokens. Four producer warps take stages in turn, and gather
// their rows of x from the L2. The consumers multiply those as a dense tile. They share a strip of
// 128 rows, and take strips of 64 in ping-pong.
#pragma once

#include "cuda/gemm/sm90_kernel.cuh"
#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

struct StripTile {
  int token;
  int matrix;
  int feature;
  int first_step;
  int steps;

  /// Only its tokens, less the first `skipped`.
  [[nodiscard]] SIEVELET_DEVICE SparseTile tokens(int skipped = 0) const {
    SparseTile tile;
    tile.token = token + skipped;
    tile.matrix = matrix;
    return tile;
  }
};

struct GatherBase {
  struct Params {};
  static constexpr int producers = 4;
  static constexpr bool multicasts = false;

  const Product& product;
  const Params& params;

  [[nodiscard]] SIEVELET_DEVICE int stage_bytes() const {
    return gather::stage_bytes(product.plan.tile_tokens, product.plan.tile_features);
  }
  [[nodiscard]] SIEVELET_DEVICE bool ping_pong() const {
    return product.plan.tile_features == gather::features;
  }
  static SIEVELET_DEVICE int sharers() { return 1; }

  template <class Tile>
  [[nodiscard]] SIEVELET_DEVICE Tile part_of(Tile tile, int warpgroup) const {
    if (!ping_pong()) tile.feature += warpgroup * gather::features;
    return tile;
  }

  /// A step's columns must arrive before its gather can start. So where a weight is small, each
  /// consumer begins by asking the L2 for one line of it.
  SIEVELET_DEVICE void prefetch() const {
    constexpr size_t line_bytes = 64;
    constexpr int consumers = sm90_threads - 128;
    if (threadIdx.x < 128) return;
    const size_t at = (size_t{blockIdx.x} * consumers + threadIdx.x - 128) * line_bytes;
    const size_t bytes = product.layout.bytes;
    if (at < bytes && bytes <= size_t{gridDim.x} * consumers * line_bytes) {
      prefetch_sector(product.weights + at);
    }
  }

  /// Each block of a cluster has a share of a tile's steps.
  SIEVELET_DEVICE bool reduce(Accumulators& acc, uint32_t memory, int warp) const {
    const Plan& plan = product.plan;
    const bool integers = product.layout.type.accumulator() == DType::int32;
    if (plan.cluster == 1) return true;
    // Or the exchange's addresses would be hoisted out of the loop over tiles, and spill.
    memory = kept_in_register(memory);
    return add_across_cluster(acc, plan.tile_tokens / 2, integers, memory, plan, warp);
  }

 protected:
  /// Where a row of x starts, in units of 16 bytes and plus one. It is 0 for an empty slot, whose
  /// column is negative.
  [[nodiscard]] SIEVELET_DEVICE uint32_t row_start(int column) const {
    return column < 0 ? 0 : column * static_cast<uint32_t>(product.x.row_bytes >> 4) + 1;
  }

  /// What to add a `row_start` to, for the 16 bytes from `token` on. Lanes past the last token must
  /// clear theirs: sent to one harmless address instead, they would make the whole copy twice as
  /// slow.
  template <int Size>
  [[nodiscard]] SIEVELET_DEVICE const uint4* chunk_of_rows(int matrix, uint32_t token) const {
    const Activations& x = product.x;
    const auto* chunks = reinterpret_cast<const uint4*>(x.data + matrix * x.matrix_bytes);
    return chunks + token / (16 / Size) - 1;
  }
};

}  // namespace sievelet::cuda

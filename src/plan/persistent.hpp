// How the persistent dense kernel cuts a product into tiles, for the planner and the kernel.
#pragma once

#include <algorithm>

#include "plan/product.hpp"
#include "plan/tiles.hpp"
#include "weights/blocks.hpp"

namespace sievelet::persistent {

inline constexpr int tile_tokens = 128;
inline constexpr int widest_tile = 256;
/// Warpgroups take tiles of this width in turn, where a block has more than one.
inline constexpr int ping_pong_features = 128;

/// Tiles are multiples of this many columns. For 2:4 each of two warpgroups takes whole blocks.
template <class Format>
inline constexpr int column_unit = blocks::features << int{std::is_same_v<Format, TwoFourLayout>};

/// The order of the tiles. A cluster takes one tile of features for each of its blocks' tokens.
///
/// The tiles of a last wave that would leave most SMs idle are cut into narrower parts.
struct Raster {
  /// Tiles go across this many features, then down the tokens, so that those which run together
  /// share both operands in the L2.
  static constexpr int panel_features = 2048;

  int tile_features;  ///< rows of the weight, with a gate's
  int cluster;
  int tile_columns;  ///< of the result
  int token_groups;  ///< a tile of tokens for each block of a cluster
  int feature_tiles;
  int panel_tiles;
  int64_t whole_tiles;  ///< counted by clusters, as are the next two
  int64_t cut_tiles = 0;
  int64_t clusters;
  int parts = 1;  ///< of each tile that is cut
  int part_columns;
  bool is_two_four;
  int steps;  ///< along K

  Raster(const Layout& layout, int tokens, int fused_gate, int features, int cluster_size, int sms)
      : tile_features(features),
        cluster(cluster_size),
        tile_columns(fused_gate != 0 ? features / 2 : features),
        token_groups(ceil_div(tokens, tile_tokens * cluster)),
        feature_tiles(ceil_div(layout.features - fused_gate, tile_columns)),
        panel_tiles(panel_features / features),
        whole_tiles(int64_t{token_groups} * feature_tiles),
        clusters(std::min<int64_t>(whole_tiles, std::max(sms / cluster, 1))),
        part_columns(tile_columns),
        is_two_four(layout.is<TwoFourLayout>()),
        steps(BlockSteps::of(layout).count) {
    const int64_t last_wave = whole_tiles % clusters;
    if (last_wave == 0 || 2 * last_wave > clusters) return;
    const int unit = is_two_four ? column_unit<TwoFourLayout> : column_unit<BlocksLayout>;
    part_columns = ceil_div(tile_columns / unit, static_cast<int>(clusters / last_wave)) * unit;
    parts = ceil_div(tile_columns, part_columns);
    cut_tiles = last_wave;
    whole_tiles -= last_wave;
  }

  [[nodiscard]] bool wants_ping_pong() const {
    return !is_two_four && tile_features == ping_pong_features &&
           whole_tiles + cut_tiles > clusters;
  }

  /// The launcher shares the memory out between stages and the epilogue.
  [[nodiscard]] Plan plan(int shared_bytes) const {
    return {.tile_tokens = tile_tokens,
            .tile_features = tile_features,
            .cluster = cluster,
            .shared_bytes = shared_bytes,
            .token_tiles = token_groups * cluster,
            .feature_tiles = feature_tiles,
            .tiles = (whole_tiles + cut_tiles * parts) * cluster,
            .blocks = clusters * cluster};
  }
};

}  // namespace sievelet::persistent

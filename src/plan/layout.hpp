// How a weight lies in its buffer. The packers and the kernels both take their facts from here.
#pragma once

#include "core/numbers.hpp"
#include "device/facts.hpp"

namespace sievelet {

enum class Format : uint8_t {
  panels,  ///< dense int8 for the CPU: [N / 16][K / 4 + 1][16 features][4 bytes]
  strips,  ///< kept columns and their vectors, strip by strip; on a GPU only CSR
  blocks,  ///< dense int8 for a GPU
  bands,   ///< for gathering from a dense tile of x in shared memory
  gather,  ///< for gathering from the L2, on Hopper
};

constexpr bool is_dense(Format format) {
  return format == Format::panels || format == Format::blocks;
}

/// Columns of K in one stage of the dense and the band kernels, and in one tile of the pruner.
inline constexpr int depth_tile = 128;

/// A gate is packed below its weight, from the next multiple of this many rows.
inline constexpr int feature_padding = 128;

/// A last quad of each feature holds the wrapping int32 sum of its `w[2i] * w[2i + 1]`.
namespace panels {
inline constexpr int features = 16;
inline constexpr int depth = 4;

constexpr int64_t offset(int64_t feature, int64_t column, int64_t columns) {
  const int64_t quad = feature / features * (ceil_div(columns, depth) + 1) + column / depth;
  return (quad * features + feature % features) * depth + column % depth;
}

constexpr int64_t pair_products(int64_t feature, int64_t columns) {
  return offset(feature, round_up(columns, depth), columns);
}
}  // namespace panels

/// [N / 64][K / 128] blocks of 64 rows of 128 bytes, swizzled as in shared memory.
namespace blocks {
inline constexpr int features = 64;
inline constexpr int bytes = features * depth_tile;

/// The row of a block that holds a feature, and the reverse. Tensor cores give a thread columns
/// 2q and 2q + 1 of every 8; in this order those are 8 consecutive features of every 32.
SIEVELET_INLINE constexpr int shuffled(int feature) {
  return (feature & ~30) | (feature >> 2 & 6) | (feature << 2 & 24);
}
}  // namespace blocks

/// A warp owns a band of 32 features, which is one to four strips. A step multiplies 32 bytes of K
/// for each strip: 1 KB of `mma` fragments, and for each slot a byte that names a row of the tile.
/// Bands are placed longest first, in groups, and a group's steps are listed tile by tile. On
/// Hopper a group is a block's bands, so that one copy fills a stage; elsewhere it is one band.
namespace bands {
inline constexpr int features = 32;
inline constexpr int per_block = 8;
inline constexpr int step_bytes = 1024;
inline constexpr int zero_rows = 8;  ///< below the tile, one in each bank group, for empty slots

/// An entry in the list of each band's steps.
struct alignas(8) Step {
  int32_t distance;  ///< from its place in that list to its number, so that lists can be joined
  uint32_t tile;     ///< of K
};
}  // namespace bands

/// A step is 32 kept columns of a strip: their numbers, -1 for none, and for each 64 features 4 KB
/// in `wgmma`'s plain layout of 8 x 8 matrices.
namespace gather {
inline constexpr int slots = 32;
inline constexpr int features = 64;
inline constexpr int step_bytes = slots * features * 2;
}  // namespace gather

struct Layout {
  Format format = Format::strips;
  DType dtype = DType::float32;  ///< uint8 weights are stored as int8
  int32_t features = 0;          ///< with a gate's, and the padding before them
  int32_t depth = 0;
  int strip = 0;  ///< the height that the kernels see
  bool has_zero_points = false;

  int64_t steps = 0;        ///< for `strips`, kept columns
  int64_t longest = 0;      ///< the most steps in one strip or band
  uint32_t first_step = 0;  ///< of a weight that is some rows of another
  int band_group = 1;
  int run = 0;      ///< the steps of every band in every tile of K, if they are all alike
  int fullest = 0;  ///< the most steps that one group of bands takes in one tile of K

  // Where the arrays start. Not every format has each.
  size_t values = 0;
  size_t indices = 0;
  size_t offsets = 0;      ///< int64 for `strips`, otherwise uint32
  size_t order = 0;        ///< int32: strips or bands, the longest first
  size_t band_steps = 0;   ///< `bands::Step`s, band by band
  size_t band_starts = 0;  ///< uint32: where each band starts among those
  size_t scales = 0;
  size_t zero_points = 0;
  size_t sums = 0;  ///< of a row's values less its zero point
  size_t bytes = 0;

  [[nodiscard]] SIEVELET_INLINE int depth_tiles() const { return ceil_div(depth, depth_tile); }
  /// Whether `strips` has uint16 columns, in place of int32.
  [[nodiscard]] SIEVELET_INLINE bool short_indices() const { return depth <= 0x10000; }
};

/// A format, and the height that the matrix's strips are regrouped to for it.
struct FormatChoice {
  Format format;
  int strip;
};

/// `vector` is 0 for a dense weight. `widening` is the factor by which the kept entries grow in
/// strips of 8.
FormatChoice choose_format(Architecture architecture, DType dtype, int vector, double widening);

}  // namespace sievelet

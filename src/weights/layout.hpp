// How a weight lies in its buffer. The packers and the kernels both take their facts from here, and
// docs/formats.md draws each format. A `size_t` is where an array starts in the buffer.
#pragma once

#include <variant>

#include "weights/operand_type.hpp"

namespace sievelet {

/// Columns of K in one stage of the dense and the band kernels, and in one tile of the pruner.
inline constexpr int depth_tile = 128;

/// A gate is packed below its weight, from the next multiple of this many rows.
inline constexpr int feature_padding = 128;

/// Dense int8 for the CPU: [N / 16][K / 4 + 1][16 features][4 bytes]. The last quad of each feature
/// holds the wrapping int32 sum of its `w[2i] * w[2i + 1]`.
struct PanelsLayout {};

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

/// Dense int8 for a GPU: [N / 64][K / 128] blocks of 64 rows of 128 bytes, swizzled as in shared
/// memory.
struct BlocksLayout {};

namespace blocks {
inline constexpr int features = 64;
inline constexpr int bytes = features * depth_tile;

/// The row of a block that holds a feature, and the reverse. Tensor cores give a thread columns
/// 2q and 2q + 1 of every 8; in this order those are 8 consecutive features of every 32.
SIEVELET_INLINE constexpr int shuffled(int feature) {
  return (feature & ~30) | (feature >> 2 & 6) | (feature << 2 & 24);
}
}  // namespace blocks

/// 2:4 weights for a GPU, in blocks like those. weights/blocks.hpp describes them.
struct TwoFourLayout {};

/// What the sparse formats share. Each cuts the rows into units of one height, strips or bands, and
/// lists each unit's kept columns in K steps.
struct SparseLayout {
  int32_t height = 1;
  uint32_t first_step = 0;  ///< of a weight that is some rows of another
  int64_t steps = 0;
  int64_t longest = 0;  ///< the most steps in one unit
  size_t indices = 0;
  size_t offsets = 0;  ///< where each unit's steps start
  size_t order = 0;    ///< int32: the units, longest first
};

/// For the CPU, and for CSR on a GPU. A step is one kept column, and `offsets` are int64.
struct StripsLayout : SparseLayout {};

/// For gathering from a dense tile of x in shared memory. A warp owns a band of 32 features, which
/// is one to four strips. A step multiplies 32 bytes of K for each strip: 1 KB of `mma` fragments,
/// and for each slot a byte that names a row of the tile. Bands are placed longest first, in
/// groups, and a group's steps are listed tile by tile, with a uint32 offset for each band in each.
struct BandsLayout : SparseLayout {
  int32_t group = 1;       ///< on Hopper a block's bands, so that one copy fills a stage
  int32_t run = 0;         ///< the steps of every band in every tile of K, if they are all alike
  int64_t fullest = 0;     ///< the most steps that one group takes in one tile of K
  size_t band_steps = 0;   ///< `bands::Step`s, band by band
  size_t band_starts = 0;  ///< uint32: where each band starts among those
};

namespace bands {
inline constexpr int features = 32;
inline constexpr int per_block = 8;
inline constexpr int step_bytes = 1024;
inline constexpr int zero_rows = 8;  ///< below the tile, one in each bank group, for empty slots

/// The bytes that name a step's rows.
SIEVELET_INLINE constexpr int row_bytes(DType dtype, int strip) {
  return (is_byte(dtype) ? 32 : 16) * (strip == 8 ? 4 : strip == 16 ? 2 : 1);
}

/// An entry in the list of each band's steps.
struct alignas(8) Step {
  int32_t distance;  ///< from its place in that list to its number, so that lists can be joined
  uint32_t tile;     ///< of K
};
}  // namespace bands

/// For gathering from the L2, on Hopper. A step is 32 kept columns of a strip: their int32 numbers,
/// -1 for none, and for each 64 features 4 KB in `wgmma`'s plain layout of 8 x 8 matrices.
/// `offsets` are uint32.
struct GatherLayout : SparseLayout {};

namespace gather {
inline constexpr int slots = 32;
inline constexpr int features = 64;
inline constexpr int step_bytes = slots * features * 2;
}  // namespace gather

using FormatLayout = std::variant<StripsLayout, PanelsLayout, BlocksLayout, BandsLayout,
                                  GatherLayout, TwoFourLayout>;

/// Arrays with four bytes for each row, in a weight that has scales.
struct QuantizationArrays {
  size_t scales = 0;
  size_t zero_points = 0;
  size_t sums = 0;  ///< of a row's values less its zero point
};

struct Layout {
  OperandType type = {};
  int32_t features = 0;  ///< with a gate's, and the padding before them
  int32_t depth = 0;
  size_t bytes = 0;  ///< of the whole buffer
  size_t values = 0;
  QuantizationArrays quantization = {};
  FormatLayout format = {};

  template <class Format>
  [[nodiscard]] SIEVELET_INLINE bool is() const {
    return std::holds_alternative<Format>(format);
  }

  /// Unchecked, so that kernels pay nothing for it: the planner gives each only its own format.
  template <class Format>
  [[nodiscard]] SIEVELET_INLINE const Format& as() const {
    if (!is<Format>()) __builtin_unreachable();
    return *std::get_if<Format>(&format);
  }
  [[nodiscard]] SIEVELET_INLINE const StripsLayout& strips() const { return as<StripsLayout>(); }
  [[nodiscard]] SIEVELET_INLINE const BandsLayout& bands() const { return as<BandsLayout>(); }
  [[nodiscard]] SIEVELET_INLINE const GatherLayout& gather() const { return as<GatherLayout>(); }

  /// Whether its kernels read every column of a token-major x, as those for 2:4 do too.
  [[nodiscard]] bool is_dense() const { return type.pattern != Pattern::column_vectors; }
  [[nodiscard]] SIEVELET_INLINE int depth_tiles() const { return ceil_div(depth, depth_tile); }
  /// Whether `StripsLayout` has uint16 columns, in place of int32.
  [[nodiscard]] SIEVELET_INLINE bool short_indices() const { return depth <= 0x10000; }
};

}  // namespace sievelet

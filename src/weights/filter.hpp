// A convolution's weight is a dense matrix whose K runs over a filter's taps and channels.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/numbers.hpp"
#include "device/facts.hpp"
#include "sievelet/shape.hpp"

namespace sievelet {

/// The last three extents of an `[N, C, R, S]` weight. A matrix has a height of zero.
struct Filter {
  int32_t channels = 0;
  int32_t height = 0;
  int32_t width = 0;

  /// Throws unless `shape` is such a weight's, within the limits.
  static Filter of(std::string_view name, const Shape& shape);

  [[nodiscard]] bool is_given() const { return height != 0; }
  [[nodiscard]] int64_t entries() const { return int64_t{channels} * height * width; }
};

/// The order of K on one device: by filter row, then chunk of channels, then tap, then channel.
/// On a GPU, 160 channels and three taps give each filter row
///
///     | tap 0: 0-127 | tap 1: 0-127 | tap 2: 0-127 | 0: 128-159 | 1: 128-159 | 2: 128-159 |
///
/// so that one load of a chunk of an image row serves consecutive columns. The CPU has one chunk.
///
/// A GPU cannot load pixels of under 16 bytes. A pass therefore *folds* their horizontal taps into
/// the channels, and the kernels see a filter of one tap in each row.
struct FilterOrder {
  /// The bytes of K in one tensor core instruction. Chunks are padded to these with zero weights.
  static constexpr int atom_bytes = 32;
  static constexpr int chunk_bytes = 128;

  int32_t rows;
  int32_t taps;        ///< in a row, as the kernels see it
  int32_t fold_pitch;  ///< the bytes from one folded tap to the next; zero if none are folded
  int32_t channels;    ///< with those of folded taps
  int32_t padded_channels;
  int32_t chunk;

  static FilterOrder of(const Filter& filter, Architecture architecture);

  [[nodiscard]] SIEVELET_INLINE int64_t row_depth() const {
    return int64_t{taps} * padded_channels;
  }
  /// A 1 x 1 filter is packed exactly as the matrix `[N, C]` is.
  [[nodiscard]] int64_t depth() const { return rows * taps == 1 ? channels : rows * row_depth(); }

  /// The padded channels of the chunk that starts at channel `first`.
  [[nodiscard]] SIEVELET_INLINE int32_t chunk_at(int32_t first) const {
    return std::min(chunk, padded_channels - first);
  }

  /// What a column of K holds, as the kernels see it.
  struct Entry {
    int32_t row;
    int32_t tap;
    int32_t channel;
  };
  [[nodiscard]] SIEVELET_INLINE Entry entry_at(uint32_t column) const {
    const uint32_t in_row = column % uint32_t(row_depth());
    const uint32_t first = in_row / (taps * chunk) * chunk;
    const uint32_t in_chunk = in_row - first * taps;
    const uint32_t width = chunk_at(int32_t(first));
    return {int32_t(column / uint32_t(row_depth())), int32_t(in_chunk / width),
            int32_t(first + in_chunk % width)};
  }

  /// The column of K that holds each of a filter's entries, which are counted as `[C, R, S]`.
  [[nodiscard]] std::vector<int32_t> columns(const Filter& filter) const;
};

}  // namespace sievelet

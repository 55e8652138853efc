// Writing each format into a host buffer, and reading it back.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "core/workspace.hpp"
#include "matrix/strips.hpp"
#include "plan/layout.hpp"

namespace sievelet::packing {

/// A weight's buffer as it grows.
struct Image {
  std::vector<uint8_t> bytes;

  /// Adds an array of zeros, and returns where it starts.
  size_t extend(size_t size) {
    const size_t offset = round_up(bytes.size(), Regions::alignment);
    bytes.resize(offset + size);
    return offset;
  }

  template <class T>
  size_t append(const std::vector<T>& array) {
    const size_t offset = extend(array.size() * sizeof(T));
    if (!array.empty()) std::memcpy(&bytes[offset], array.data(), array.size() * sizeof(T));
    return offset;
  }
};

/// The strips or bands with these lengths, the longest first.
std::vector<int32_t> longest_first(const std::vector<int64_t>& lengths);

/// Counts a strip's or band's steps into `layout`, whose offsets have 32 bits.
void count_steps(Layout& layout, int64_t steps);

/// Where a dense format keeps one value, counted from `layout.values`.
int64_t dense_offset(const Layout& layout, int64_t feature, int64_t column);
size_t dense_bytes(const Layout& layout);
/// Fills in the last quad of each feature of `panels`, from the others.
void add_pair_products(const Layout& layout, uint8_t* values);

// A packer is given strips of `layout.strip` rows and fills in the rest of `layout`. An unpacker
// adds the values, less any zero point, into a row-major `[features, depth]` array.

void pack_strips(const Matrix& matrix, std::span<const int32_t> zero_points, Layout& layout,
                 Image& image);
void pack_bands(const Matrix& matrix, Layout& layout, Image& image);
void pack_gather(const Matrix& matrix, Layout& layout, Image& image);

/// Some rows of a weight in the `strips` format, from the start of a strip, less any zero points.
Matrix read_strips(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows);

void unpack_dense(const Layout& layout, const uint8_t* bytes, float* dense);
void unpack_strips(const Layout& layout, const uint8_t* bytes, float* dense);
void unpack_bands(const Layout& layout, const uint8_t* bytes, float* dense);
void unpack_gather(const Layout& layout, const uint8_t* bytes, float* dense);

}  // namespace sievelet::packing

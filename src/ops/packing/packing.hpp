// Writing each format into a host buffer, and reading it back.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "core/workspace.hpp"
#include "matrix/strips.hpp"
#include "plan/layout.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::packing {

using Allocate = decltype(PackOptions::allocate);

/// A weight's buffer as it grows.
struct Image {
  std::span<uint8_t> bytes;
  Array room;  ///< which starts with them

  /// Adds an array of zeros, and returns where it starts.
  size_t extend(size_t size);

  template <class T>
  size_t append(const std::vector<T>& array) {
    const size_t offset = extend(array.size() * sizeof(T));
    if (!array.empty()) std::memcpy(&bytes[offset], array.data(), array.size() * sizeof(T));
    return offset;
  }
};

/// Between the host and `device`, either way.
void copy_bytes(Device device, void* to, const void* from, size_t bytes);

/// Finishes a weight, in a buffer on its device that is from `allocate` if there is one.
Weight upload(Weight::Packed packed, Image image, const Allocate& allocate);

/// The strips or bands with these lengths, the longest first.
std::vector<int32_t> longest_first(const std::vector<int64_t>& lengths);

/// Where each strip or band of this height lies in the order of a GPU's format.
std::vector<int32_t> places_of(const Layout& layout, const uint8_t* bytes, int height);

/// Counts a strip's or band's steps into `layout`, whose offsets have 32 bits.
void count_steps(Layout& layout, int64_t steps);

/// Where a dense format keeps one value, counted from `layout.values`.
int64_t dense_offset(const Layout& layout, int64_t feature, int64_t column);
size_t dense_bytes(const Layout& layout);
/// Fills in the last quad of each feature of `panels`, from the others.
void add_pair_products(const Layout& layout, uint8_t* values);

// One feature's bytes. `flip` has the bits in which they differ from the stored ones.

void write_dense_row(const Layout& layout, uint8_t* values, int64_t feature, uint8_t flip,
                     const uint8_t* from);
void read_dense_row(const Layout& layout, const uint8_t* values, int64_t feature, uint8_t flip,
                    uint8_t* to);

// A packer is given strips of `layout.strip` rows and fills in the rest of `layout`.

void pack_strips(Matrix matrix, std::span<const int32_t> zero_points, Layout& layout, Image& image);
void pack_bands(const Matrix& matrix, Layout& layout, Image& image);
void pack_gather(const Matrix& matrix, Layout& layout, Image& image);

// A reader returns such strips, less any zero points. `first_row` starts a strip.

Matrix read_strips(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows);
Matrix read_bands(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows);
Matrix read_gather(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows);

}  // namespace sievelet::packing

// The host's side of a weight format. Each format is one file that defines one `Format`.
#pragma once

#include <functional>
#include <optional>

#include "device/facts.hpp"
#include "matrix/strips.hpp"
#include "weights/image.hpp"
#include "weights/layout.hpp"

namespace sievelet::weights {

/// uint8 values and their zero points are stored this much lower, as int8.
constexpr int stored_shift(DType dtype) { return dtype == DType::uint8 ? 128 : 0; }

/// A weight or its gate on the host, on its way into a buffer or out of one.
struct Projection {
  int64_t first_row = 0;  ///< in the layout
  HostArray values = {};  ///< `[N, K]`; empty for a sparse matrix that was never spelled out
  std::vector<float> scales = {};
  std::vector<int32_t> zero_points = {};
  std::optional<Matrix> strips = {};  ///< in place of `values`; integers less their zero point
  int rotation = 0;
  int64_t nonzeros = 0;  ///< counted while quantized values are packed
};

/// A packed weight, on any device.
struct Part {
  Layout layout;
  Device device;
  const uint8_t* data;
};

struct Format {
  /// Appends the format's arrays to `image`, and notes them in `layout`. The quantization arrays
  /// are already there. Dense formats take the `values` of each projection. Sparse ones take one
  /// projection with `strips` of the layout's height.
  void (*pack)(std::span<Projection> projections, Layout& layout, Image& image);
  /// The reverse, for `rows` rows from `to.first_row`. Dense formats fill in `to.values`.
  void (*unpack)(const Layout& layout, const uint8_t* bytes, int64_t rows, Projection& to);
  /// Fills in what the planner reads, for strips that each keep `kept` columns.
  void (*estimate)(Layout& layout, double kept) = nullptr;

  // A format that can be neither cut nor joined leaves out the rest.

  /// Slices start and end at multiples of this many rows. It is 0 if this weight has no slices.
  int (*granule)(const Layout& layout) = nullptr;
  /// Moves the format's arrays on by `first` rows. `layout.features` is already the slice's.
  void (*slice)(Layout& layout, int64_t first) = nullptr;
  /// Appends the format's arrays for the rows of all parts, which `layout` already counts.
  void (*concat)(std::span<const Part> parts, Layout& layout, Image& image) = nullptr;
};

extern const Format panels_format, blocks_format, strips_format, bands_format, gather_format,
    two_four_format;

const Format& format_of(const Layout& layout);

/// Sets the format that suits a device, and the height that strips are regrouped to for it.
/// `vector` is 0 for a dense weight. `widening` is the factor by which the kept entries grow in
/// strips of 8.
void choose_format(Layout& layout, Architecture architecture, int vector, double widening = 1);

/// Sets the format for 2:4 if the device's sparse tensor cores can multiply this type, and tells
/// whether they can. Otherwise the weight runs as a dense one.
bool choose_two_four(Layout& layout, Architecture architecture);

/// As much of the layout as the planner reads, for a weight that does not exist yet, whose strips
/// of `vector` rows all keep `density` of their columns.
Layout typical_layout(Architecture architecture, DType dtype, int32_t features, int32_t depth,
                      int vector, double density);

/// As `Format::granule`, for any format.
int granule_of(const Layout& layout);

/// `rows` rows from `first` on, over the same buffer.
Layout slice(Layout layout, int64_t first, int64_t rows);

/// The rows of all parts, which have the type, depth and format of `like`.
Layout concat(const Layout& like, std::span<const Part> parts, Image& image);

/// Some bytes of a part's buffer.
struct Extent {
  size_t start;
  int64_t bytes;
};

/// Appends one extent of each part as one array, and returns where that starts.
size_t concat_array(std::span<const Part> parts, Image& image,
                    const std::function<Extent(const Layout&)>& extent_of);

}  // namespace sievelet::weights

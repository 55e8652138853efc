// How the Hopper convolution keeps its input in shared memory, for the planner and the kernel.
//
// A slab is what 128 results need of one chunk of channels, for one row of the filter. The TMA
// walks the padded image rows under those results, one after another, so each tap of the row finds
// its pixels in the same slab, a little further along:
//
//     slab     . . d e f 0 | 0 g h i j k l 0 | 0 m n o . .     (0: padding; |: the next image row)
//     tap 0        d e       0 g h i j k       0 m
//     tap 1          e f       g h i j k l       m n
//     tap 2            f 0       h i j k l 0       n o
//
// Where that would take too much memory, each tap has a slab of its own, of exactly 128 pixels.
#pragma once

#include <algorithm>
#include <bit>

#include "plan/images.hpp"
#include "plan/persistent.hpp"

namespace sievelet {

/// Divides numbers below 2^31 by multiplying, which takes a kernel two instructions, not twenty.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t divisor)
      : shift_(31 + std::bit_width(divisor - 1)),
        factor_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, divisor))) {}

  friend SIEVELET_INLINE int32_t operator/(int32_t number, Divisor by) {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(number)} * by.factor_ >> by.shift_);
  }

 private:
  uint32_t shift_ = 0;
  uint32_t factor_ = 0;
};

/// A `Convolution`'s divisions.
struct Divisors {
  Divisor rows;
  Divisor columns;
  Divisor row_dilation;
  Divisor column_dilation;

  explicit Divisors(const Convolution& conv)
      : rows(conv.down.output),
        columns(conv.across.output),
        row_dilation(conv.down.dilation),
        column_dilation(conv.across.dilation) {}
};

struct Slabs {
  static constexpr int most_bytes = 40 << 10;
  /// Behind the slabs are their barriers, a row of the zero point for each consumer warp, and a
  /// table with 8 bytes for each atom of K.
  static constexpr int barriers_bytes = 256;
  static constexpr int table_start = barriers_bytes + 8 * 128;
  static constexpr int direct_terms_bytes = 3 << 10;  ///< of the direct epilogue
  static constexpr int most_atoms = 2048;
  /// Bits in a mask of the filter's rows or taps that lie in the padding.
  static constexpr int mask_bits = 15;

  int taps;         ///< that share a slab
  int pitch;        ///< bytes of a pixel: 32, 64 or 128
  int walk_stride;  ///< of the TMA along an image row
  int spacing;      ///< pixels of the slab from one result to the next
  int row_pixels;   ///< that the TMA walks in one image row
  int pixels;
  int bytes;
  int in_tile;
  int atoms;
  bool masks;  ///< the padding holds something other than the zeros that the TMA fills in

  Slabs(const Convolution& conv, bool shares_taps) {
    constexpr int results = persistent::tile_tokens;
    const Window& across = conv.across;
    const FilterOrder& order = conv.order;
    const int padded = order.padded_channels;
    taps = shares_taps ? across.size : 1;
    pitch = padded > 64 ? 128 : padded;
    walk_stride = shares_taps ? 1 : across.stride;
    spacing = shares_taps ? across.stride : 1;
    const int reach = (taps - 1) * across.dilation + 1;
    row_pixels = (across.output - 1) * spacing + reach;
    const int64_t row_ends = ceil_div(results - 1, across.output);
    const int64_t span = int64_t{results - 1} * spacing + reach +
                         row_ends * std::max(row_pixels - across.output * spacing, 0);
    pixels = static_cast<int>(std::min<int64_t>(span, most_bytes));
    bytes = round_up(pixels * pitch, 1024);
    in_tile = order.rows * ceil_div(padded, order.chunk) * (across.size / taps);
    atoms = static_cast<int>(order.rows * order.row_depth() / FilterOrder::atom_bytes);
    const Source& zero = conv.zero_point;
    masks = (zero.data != nullptr || zero.constant != 0) && (conv.down.pads() || across.pads());
  }

  /// The kernel reads up to four entries ahead.
  [[nodiscard]] SIEVELET_INLINE int table_entries() const { return atoms + 4; }
  [[nodiscard]] int extra_bytes() const { return table_start + 8 * table_entries(); }

  /// The corners of the box of positions that the TMA walks, from the image's first and last pixel.
  [[nodiscard]] static int lower_corner(const Window& window) { return -window.padding; }
  [[nodiscard]] static int upper_corner(const Window& window, int taps) {
    return window.at(window.output - 1, taps - 1) - (window.input - 1);
  }

  /// Whether the TMA's limits and shared memory allow these slabs.
  [[nodiscard]] bool suit(const Convolution& conv) const {
    const auto fits = [](const Window& window, int shared_taps) {
      const int upper = upper_corner(window, shared_taps);
      return window.stride <= 8 && lower_corner(window) >= -128 && upper >= -128 && upper < 128 &&
             (window.size - 1) * window.dilation < 256;
    };
    const bool can_mask =
        conv.zero_point.row_stride == 0 && std::max(conv.down.size, conv.across.size) <= mask_bits;
    return fits(conv.down, 1) && fits(conv.across, taps) && pixels <= 1024 && bytes <= most_bytes &&
           atoms <= most_atoms && (can_mask || !masks);
  }
};

}  // namespace sievelet

// How a consumer warp of the Hopper convolution reads its operand A from the slabs that
// plan/slabs.hpp draws. Each lane gives `ldmatrix` the address of one pixel, so a tap is an offset,
// and a pixel in the padding is the address of a row of zero points.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "plan/slabs.hpp"

namespace sievelet::cuda {

/// Where one instruction's 32 bytes of K lie in their slab. A table in shared memory lists them,
/// which leaves the main loop with no counters but one.
struct alignas(8) Atom {
  static constexpr uint32_t opens_slab = 1U << 31;

  uint32_t offset;  ///< from a result's first pixel
  uint32_t bits;    ///< one for its filter row, one for its tap, and `opens_slab`

  static SIEVELET_DEVICE uint32_t row_bit(int row) { return 1U << row % Slabs::mask_bits; }
  static SIEVELET_DEVICE uint32_t tap_bit(int tap) { return row_bit(tap) << Slabs::mask_bits; }

  /// The entries after the last are read ahead, and not used.
  static SIEVELET_DEVICE Atom at(int index, const Convolution& conv, const Slabs& slabs) {
    if (index >= slabs.atoms) return {0, 0};
    const auto [row, tap, channel] = conv.order.entry_at(index * FilterOrder::atom_bytes);
    const uint32_t within = uint32_t(channel) % FilterOrder::chunk_bytes;
    const int shift = slabs.taps == 1 ? 0 : tap;
    return {shift * conv.across.dilation * slabs.pitch + within,
            row_bit(row) | tap_bit(tap) | (shift == 0 && within == 0 ? opens_slab : 0)};
  }
};

/// One atom of a warp's 16 rows in each of `Products` products.
template <int Products>
using Fragments = uint32_t[Products][4];

template <int Products>
class SlabReader {
 public:
  /// `row_of(product)` is this lane's row of the tile that starts at `token`.
  template <class RowOf>
  SIEVELET_DEVICE SlabReader(const Convolution& conv, const Slabs& slabs, const Divisors& by,
                             Pipeline& ring, const Atom* atoms, uint32_t padding_row, int token,
                             RowOf row_of)
      : ring_(ring),
        atoms_(atoms),
        next_(*atoms),
        padding_row_(kept_in_register(padding_row)),
        swizzle_(slabs.pitch - 16),
        first_lane_(kept_in_register(lane_index() == 0 ? -1 : 0)) {
    const int width = conv.across.output;
    const int first_line = token / by.columns;
    const int first_column = token - first_line * width;
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      const int along = first_column + row_of(i);
      const int lines = along / by.columns;
      const int column = along - lines * width;
      const int pixel = lines * slabs.row_pixels + (column - first_column) * slabs.spacing;
      starts_[i] = pixel * slabs.pitch + lane_index() / 16 * 16;
      masks_[i] = 0;
      if (slabs.masks) {
        const int line = first_line + lines;
        masks_[i] =
            padded_taps(conv.down, by.row_dilation, line - line / by.rows * conv.down.output) |
            padded_taps(conv.across, by.column_dilation, column) << Slabs::mask_bits;
      }
      pin(starts_[i]);
      pin(masks_[i]);
    }
  }

  /// Reads the first of `Run` atoms of one tap. `last` is what was read before.
  template <int Run>
  SIEVELET_DEVICE void read_next(Fragments<Products>& to, const Fragments<Products>& last) {
    const Atom atom = next_;
    next_ = *(atoms_ += Run);
    if (__builtin_expect((atom.bits & Atom::opens_slab) != 0, false)) {
      // The swizzle is even. Still the arrival waits for the last read, which a refill could
      // otherwise overtake.
      release_slab(last[Products - 1][3] & swizzle_ & 1);
      ring_.wait_until_full();
      slab_ = ring_.stage();
      empty_ = ring_.empty().address & first_lane_;
      ring_.advance();
    }
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      uint32_t address = slab_ + starts_[i] + atom.offset;
      address ^= address >> 3 & swizzle_;
      // The row of zero points is read in the same banks.
      asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p lop3.b32 %0, %0, 0x70, %2, 0xEA; }"
          : "+r"(address)
          : "r"(masks_[i] & atom.bits), "r"(padding_row_));
      load_matrices(to[i], addresses_[i] = address);
    }
  }

  /// Reads the second of a run of two.
  SIEVELET_DEVICE void read_second(Fragments<Products>& to) const {
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      load_matrices(to[i], addresses_[i] ^ FilterOrder::atom_bytes);
    }
  }

  SIEVELET_DEVICE void release_slab(uint32_t zero = 0) const {
    if (empty_ != 0) Barrier{empty_ + zero}.arrive();
  }

 private:
  /// A bit for each tap of one result's window that lies in the padding.
  static SIEVELET_DEVICE uint32_t padded_taps(const Window& window, Divisor dilation, int result) {
    const auto taps_before = [&](int position) {
      const int taps = max(position - window.at(result) + window.dilation - 1, 0) / dilation;
      return (1U << min(taps, Slabs::mask_bits)) - 1;
    };
    return taps_before(0) | (taps_before(window.input) ^ ((1U << Slabs::mask_bits) - 1));
  }

  Pipeline& ring_;
  const Atom* atoms_;
  Atom next_;
  uint32_t padding_row_;
  uint32_t swizzle_;
  uint32_t first_lane_;  ///< all ones there
  uint32_t slab_ = 0;
  uint32_t empty_ = 0;  ///< the slab's barrier, in one lane
  uint32_t addresses_[Products] = {};
  uint32_t starts_[Products];
  uint32_t masks_[Products];
};

}  // namespace sievelet::cuda

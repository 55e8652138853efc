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
  static constexpr uint32_t opens_slab = 1U << 30;
  static constexpr uint32_t opens_tap = 1U << 31;

  /// From a result's first pixel, if it opens a tap. Otherwise the bits in which its address
  /// differs from that of the atom before.
  uint32_t offset;
  uint32_t bits;  ///< one for its filter row, one for its tap, and the two above

  static SIEVELET_DEVICE uint32_t row_bit(int row) { return 1U << row % Slabs::mask_bits; }
  static SIEVELET_DEVICE uint32_t tap_bit(int tap) { return row_bit(tap) << Slabs::mask_bits; }

  /// The entries after the last are read ahead, and not used.
  static SIEVELET_DEVICE Atom at(int index, const Convolution& conv, const Slabs& slabs) {
    if (index >= slabs.atoms) return {0, 0};
    const auto [row, tap, channel] = conv.order.entry_at(index * FilterOrder::atom_bytes);
    const uint32_t within = uint32_t(channel) % FilterOrder::chunk_bytes;
    if (within != 0) return {within ^ (within - FilterOrder::atom_bytes), 0};
    const int shift = slabs.taps == 1 ? 0 : tap;
    return {uint32_t(shift * conv.across.dilation * slabs.pitch),
            row_bit(row) | tap_bit(tap) | opens_tap | (shift == 0 ? opens_slab : 0)};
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
  SIEVELET_DEVICE SlabReader(const Convolution& conv, const Slabs& slabs, Pipeline ring,
                             const Atom* atoms, uint32_t padding_row, int token, RowOf row_of)
      : ring_(ring),
        atoms_(atoms),
        next_(*atoms),
        padding_row_(kept_in_register(padding_row)),
        swizzle_(slabs.pitch - 16),
        is_first_lane_(kept_in_register(lane_index()) == 0) {
    const uint32_t width = conv.across.output;
    const uint32_t first_line = uint32_t(token) / width;
    const int first_column = token - first_line * width;
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      const uint32_t along = first_column + row_of(i);
      const uint32_t lines = along / width;
      const int column = along - lines * width;
      const int pixel = lines * slabs.row_pixels + (column - first_column) * slabs.spacing;
      starts_[i] = pixel * slabs.pitch + lane_index() / 16 * 16;
      masks_[i] =
          slabs.masks ? padded_taps(conv, (first_line + lines) % conv.down.output, column) : 0;
      pin(starts_[i]);
      pin(masks_[i]);
    }
  }

  /// `last` is what the call before read.
  SIEVELET_DEVICE void read_next(Fragments<Products>& to, const Fragments<Products>& last) {
    const Atom atom = next_;
    next_ = *++atoms_;
    if ((atom.bits & Atom::opens_tap) == 0) {
#pragma unroll
      for (uint32_t& address : addresses_) address ^= atom.offset;
    } else {
      if ((atom.bits & Atom::opens_slab) != 0) {
        // The swizzle is even. Still the arrival waits for the last read, which a refill could
        // otherwise overtake.
        release_slab(last[Products - 1][3] & swizzle_ & 1);
        ring_.wait_until_full();
        slab_ = ring_.stage();
        empty_ = is_first_lane_ ? ring_.empty().address : 0;
        ring_.advance();
      }
#pragma unroll
      for (int i = 0; i < Products; ++i) {
        uint32_t& address = addresses_[i];
        address = slab_ + starts_[i] + atom.offset;
        address ^= address >> 3 & swizzle_;
        // The row of zero points is read in the same banks.
        if ((masks_[i] & atom.bits) != 0) address = (address & 0x70) | padding_row_;
      }
    }
#pragma unroll
    for (int i = 0; i < Products; ++i) load_matrices(to[i], addresses_[i]);
  }

  SIEVELET_DEVICE void release_slab(uint32_t zero = 0) const {
    if (empty_ != 0) Barrier{empty_ + zero}.arrive();
  }

 private:
  /// The filter rows and taps of one result that lie in the padding.
  static SIEVELET_DEVICE uint32_t padded_taps(const Convolution& conv, int row, int column) {
    uint32_t mask = 0;
#pragma unroll 1
    for (int r = 0; r < conv.down.size; ++r) {
      if (!conv.down.holds(conv.down.at(row, r))) mask |= 1U << r;
    }
#pragma unroll 1
    for (int s = 0; s < conv.across.size; ++s) {
      if (!conv.across.holds(conv.across.at(column, s))) mask |= 1U << Slabs::mask_bits << s;
    }
    return mask;
  }

  Pipeline ring_;
  const Atom* atoms_;
  Atom next_;
  uint32_t padding_row_;
  uint32_t swizzle_;
  bool is_first_lane_;
  uint32_t slab_ = 0;
  uint32_t empty_ = 0;  ///< the slab's barrier, in one lane
  uint32_t addresses_[Products] = {};
  uint32_t starts_[Products];
  uint32_t masks_[Products];
};

}  // namespace sievelet::cuda

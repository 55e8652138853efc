// The block Hadamard transform of values that a warp holds in registers, 16 to a thread.
//
// The transform is one stage of butterflies, (a, b) -> (a + b, a - b), for each bit of an element's
// index within its block, in any order. A bit that selects a register costs an addition; one that
// selects a lane costs a shuffle too, unless a tensor core does it.
#pragma once

#include "cuda/common/pieces.cuh"
#include "plan/rowwise.hpp"

namespace sievelet::cuda {

inline constexpr int fragment_size = 2 * piece;
using Fragment = float[fragment_size];

SIEVELET_DEVICE void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b;
  a = sum;
}

template <int Distance>
SIEVELET_DEVICE void register_butterflies(Fragment& values) {
#pragma unroll
  for (int i = 0; i < fragment_size; ++i) {
    if ((i & Distance) == 0) butterfly(values[i], values[i + Distance]);
  }
}

/// A stage for each distance between lanes from `first` up to, but without, `end`.
SIEVELET_DEVICE void lane_butterflies(Fragment& values, int first, int end) {
#pragma unroll 1
  for (int distance = first; distance < end; distance *= 2) {
    const float sign = (lane_index() & distance) == 0 ? 1 : -1;
#pragma unroll
    for (float& value : values) {
      value = fused(value, sign, __shfl_xor_sync(all_lanes, value, distance));
    }
  }
}

SIEVELET_DEVICE void multiply_by(Fragment& values, float factor) {
#pragma unroll
  for (float& value : values) value *= factor;
}

/// Any block, of values that lie as in `TensorHadamard`'s diagram, with the next 64 in the next
/// four lanes. `done` is the block that has been transformed already: 1 or 64.
SIEVELET_DEVICE void finish_hadamard(Fragment& values, int done, int block) {
  multiply_by(values, hadamard_factor(block / done));
  if (done == 1) {
    register_butterflies<1>(values);
    if (block > 2) register_butterflies<2>(values);
    if (block > 4) register_butterflies<4>(values);
    if (block > 32) register_butterflies<piece>(values);
  }
  lane_butterflies(values, done == 1 ? 1 : 4, block <= 32 ? block / piece : block / fragment_size);
}

/// Blocks of 64 16-bit values on the tensor cores. Four neighbouring lanes hold a block, two pieces
/// each:
///
///     elements   0-7  8-15  16-23  24-31  32-39  40-47  48-55  56-63
///     lane        0     1     2      3      0      1      2      3
///     piece       0     0     0      0      1      1      1      1
///
/// A piece's four words are, as they lie, the A operand of an m16n8k16 product. Its K axis then
/// runs over bits 0, 2, 3 and 4 of the index, so B is a Hadamard matrix of 16, divided by 8.
/// Accumulating the second piece with either sign does bit 5, which leaves bit 1 to the registers.
/// The products are exact and the sums are float32, so nothing overflows or is rounded to 16 bits.
template <DType X>
class TensorHadamard {
 public:
  static constexpr int block = 64;

  SIEVELET_DEVICE TensorHadamard() {
    // A lane holds B's column `lane / 4`, at the rows `2 * (lane % 4)` and the next, and 8 below.
    const int column = lane_index() / 4;
    const int row = lane_index() % 4 * 2;
    const auto entry = [&](int k) { return __popc(k & column) % 2 == 0 ? 0.125F : -0.125F; };
    plus_ = encode_pair<X>(entry(row), entry(row + 1));
    minus_ = plus_ ^ 0x80008000;
  }

  /// From the words of two pieces to their 16 values.
  SIEVELET_DEVICE void apply(const Piece& first, const Piece& second, Fragment& values) const {
    const uint32_t low[] = {word(first[0]), word(first[1]), word(first[2]), word(first[3])};
    const uint32_t high[] = {word(second[0]), word(second[1]), word(second[2]), word(second[3])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {  // of B's 16 columns: bit 2 of the result's index
      const uint32_t below = half == 0 ? plus_ : minus_;
      uint32_t sums[4] = {};
      mma<X>(sums, low, plus_, below);
      uint32_t differences[4] = {sums[0], sums[1], sums[2], sums[3]};
      mma<X>(sums, high, plus_, below);
      mma<X>(differences, high, minus_, half == 0 ? minus_ : plus_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[4 * half + i] = __uint_as_float(sums[i]);
        values[piece + 4 * half + i] = __uint_as_float(differences[i]);
      }
    }
    register_butterflies<2>(values);
  }

 private:
  uint32_t plus_;
  uint32_t minus_;
};

}  // namespace sievelet::cuda

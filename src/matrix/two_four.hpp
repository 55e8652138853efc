// The logical form of a 2:4 matrix: two values for every four columns, and where they stand.
#pragma once

#include <span>
#include <string_view>

#include "matrix/rows.hpp"

namespace sievelet {

struct TwoFourMatrix {
  /// `[N, 2 * ceil(K / 4)]`. A group with fewer than two nonzeros keeps its first zeros.
  Array values;
  /// uint8 `[N, ceil(K / 8)]`. From its low end, a byte has two bits for each of four values: the
  /// column within its group. The two of a group ascend.
  Array positions;
};

/// The positions of a group of zeros: its first two columns.
inline constexpr uint8_t leading_positions = 0b0100;

/// `zero_points` has one for each row, or is empty. `name` is the matrix's, for the error that says
/// where it breaks the pattern.
TwoFourMatrix compress_two_four(std::string_view name, const HostArray& dense,
                                std::span<const int32_t> zero_points = {});

/// Writes every cell of `dense`. Positions from a file may be any, and are checked.
void expand_two_four(std::string_view name, const TwoFourMatrix& matrix,
                     std::span<const int32_t> zero_points, const View& dense);

/// The same for a contiguous `[N, C, R, S]` filter of bytes, whose pattern runs along the channels
/// of each tap. The values and positions are `[N, R, S, ...]`.
TwoFourMatrix compress_two_four_filter(std::string_view name, const Array& filter,
                                       std::span<const int32_t> zero_points);
void expand_two_four_filter(std::string_view name, const TwoFourMatrix& taps,
                            std::span<const int32_t> zero_points, const Array& filter);

}  // namespace sievelet

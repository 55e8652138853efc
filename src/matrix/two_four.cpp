#include "matrix/two_four.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "core/numbers.hpp"

namespace sievelet {
namespace {

/// For each mask of a group's nonzeros, the positions that cover them, or 0 if there are too many.
constexpr std::array<uint8_t, 16> covering_positions = [] {
  std::array<uint8_t, 16> table{};
  for (unsigned mask = 0; mask < table.size(); ++mask) {
    if (std::popcount(mask) > 2) continue;
    unsigned kept = mask;
    while (std::popcount(kept) < 2) kept |= kept + 1;
    table[mask] = std::countr_zero(kept) | (std::bit_width(kept) - 1) << 2;
  }
  return table;
}();

/// Calls `body` with an unsigned integer as wide as an element.
template <class Body>
void with_bits(DType dtype, Body body) {
  switch (size_of(dtype)) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

template <class Bits>
Bits zero_in(std::span<const int32_t> zero_points, int64_t row) {
  return zero_points.empty() ? 0 : static_cast<Bits>(zero_points[row]);
}

/// A filter as a matrix that has a row of channels for each tap of each feature.
struct TapRows {
  TapRows(const Shape& filter, std::span<const int32_t> of_features, DType dtype)
      : taps(filter[1] == 0 ? 0 : filter[2] * filter[3]),
        matrix(dtype, {filter[0] * taps, filter[1]}) {
    for (const int32_t each : of_features) zero_points.insert(zero_points.end(), taps, each);
  }

  /// Calls `visit` with each cell of the matrix and the same one of the filter.
  template <class Visit>
  void pair_with(const Array& filter, Visit visit) const {
    const int64_t channels = matrix.shape[1];
    const std::span cells = matrix.as<uint8_t>();
    int64_t index = 0;
    for (uint8_t& entry : filter.as<uint8_t>()) {
      const int64_t row = index / (channels * taps) * taps + index % taps;
      visit(cells[row * channels + index / taps % channels], entry);
      ++index;
    }
  }

  static std::string name_for(std::string_view filter) {
    return std::string(filter) + ", which has a row of channels for each tap of each filter,";
  }

  int64_t taps;  ///< none without channels, when a file's size does not bound them
  Array matrix;
  std::vector<int32_t> zero_points;
};

}  // namespace

TwoFourMatrix compress_two_four(std::string_view name, const HostArray& dense,
                                std::span<const int32_t> zero_points) {
  const int64_t rows = dense.shape[0];
  const int64_t depth = dense.shape[1];
  const int64_t groups = ceil_div(depth, 4);
  const TwoFourMatrix matrix{Array(dense.dtype, {rows, 2 * groups}),
                             Array(DType::uint8, {rows, ceil_div(groups, 2)})};
  with_bits(dense.dtype, [&]<class Bits>(Bits) {
    // A mask leaves -0 behind, so a float's sign does not count.
    constexpr Bits compared = sizeof(Bits) == 1 ? Bits(-1) : Bits(-1) >> 1;
    auto* values = static_cast<Bits*>(matrix.values.data);
    for (int64_t row = 0; row < rows; ++row) {
      const auto* from = reinterpret_cast<const Bits*>(dense.row(row));
      const Bits zero = zero_in<Bits>(zero_points, row);
      uint8_t* positions = matrix.positions.as<uint8_t>().data() + row * ceil_div(groups, 2);
      for (int64_t group = 0; group < groups; ++group) {
        std::array<Bits, 4> four;
        unsigned mask = 0;
        for (int i = 0; i < 4; ++i) {
          four[i] = 4 * group + i < depth ? from[4 * group + i] : zero;
          mask |= unsigned{(four[i] & compared) != zero} << i;
        }
        const uint8_t two = covering_positions[mask];
        if (two == 0) {
          fail("row ", row, " of ", name, " has ", std::popcount(mask), " nonzeros in columns ",
               4 * group, " to ", std::min(4 * group + 4, depth) - 1,
               "; expected at most 2, for the pattern 2:4");
        }
        *values++ = four[two & 3];
        *values++ = four[two >> 2];
        uint8_t& byte = positions[group / 2];
        byte = group % 2 == 0 ? two | leading_positions << 4 : (byte & 15) | two << 4;
      }
    }
  });
  return matrix;
}

void expand_two_four(std::string_view name, const TwoFourMatrix& matrix,
                     std::span<const int32_t> zero_points, const View& dense) {
  const int64_t depth = dense.shape[1];
  const int64_t groups = ceil_div(depth, 4);
  with_bits(dense.dtype, [&]<class Bits>(Bits) {
    const auto* values = static_cast<const Bits*>(matrix.values.data);
    for (int64_t row = 0; row < dense.shape[0]; ++row) {
      Bits* to = static_cast<Bits*>(dense.data) + row * dense.strides[0];
      std::fill_n(to, depth, zero_in<Bits>(zero_points, row));
      const uint8_t* positions = matrix.positions.as<uint8_t>().data() + row * ceil_div(groups, 2);
      for (int64_t group = 0; group < groups; ++group, values += 2) {
        const int two = positions[group / 2] >> (group % 2 * 4);
        const int64_t first = 4 * group + (two & 3);
        const int64_t second = 4 * group + (two >> 2 & 3);
        if (first >= second) {
          fail("row ", row, " of ", name, " names column ", first, " and then column ", second,
               "; expected them to ascend");
        }
        if (first < depth) to[first] = values[0];
        if (second < depth) to[second] = values[1];
      }
    }
  });
}

TwoFourMatrix compress_two_four_filter(std::string_view name, const Array& filter,
                                       std::span<const int32_t> zero_points) {
  const TapRows rows(filter.shape, zero_points, filter.dtype);
  rows.pair_with(filter, [](uint8_t& cell, uint8_t entry) { cell = entry; });
  const auto [values, positions] =
      compress_two_four(TapRows::name_for(name), HostArray(rows.matrix), rows.zero_points);
  const auto by_tap = [&](const Array& part) {
    Array taps(part.dtype, {filter.shape[0], filter.shape[2], filter.shape[3], part.shape[1]});
    std::ranges::copy(part.bytes(), taps.bytes().begin());
    return taps;
  };
  return {by_tap(values), by_tap(positions)};
}

void expand_two_four_filter(std::string_view name, const TwoFourMatrix& taps,
                            std::span<const int32_t> zero_points, const Array& filter) {
  const TapRows rows(filter.shape, zero_points, filter.dtype);
  expand_two_four(TapRows::name_for(name), taps, rows.zero_points, rows.matrix);
  rows.pair_with(filter, [](uint8_t cell, uint8_t& entry) { entry = cell; });
}

}  // namespace sievelet

// Finding the column vectors in a matrix's zeros.
#pragma once

#include <array>

#include "matrix/strips.hpp"

namespace sievelet {

struct StripPattern {
  int vector;
  double density;
};

/// How many entries a matrix would keep in strips of each height, from its own up to 128.
class Census {
 public:
  explicit Census(const Matrix& matrix);
  /// Of the entries that differ from their row's zero point, or from 0 if there are none.
  Census(const HostArray& matrix, std::span<const int32_t> zero_points);

  [[nodiscard]] int64_t entries(int vector) const;

  /// The tallest strips that the zeros allow without keeping much more than the nonzeros.
  [[nodiscard]] StripPattern pattern() const;

 private:
  static constexpr int levels = 8;
  static constexpr int tallest = 1 << (levels - 1);

  int lowest_;
  int64_t cells_;
  std::array<int64_t, levels> entries_ = {};  ///< by the height's logarithm
};

}  // namespace sievelet

// Reading and writing arrays of any type on the host a row at a time, so that no pass over a weight
// needs a converted copy of all of it.
#pragma once

#include <span>

#include "core/numbers.hpp"
#include "sievelet/array.hpp"

namespace sievelet {

/// An array in host memory with contiguous rows: the one given if it is such, and else a copy.
class HostArray : public View {
 public:
  HostArray() = default;
  explicit HostArray(const View& source);

  /// The first byte of a row of a matrix.
  [[nodiscard]] const uint8_t* row(int64_t index) const {
    return static_cast<const uint8_t*>(data) + index * strides[0] * size_of(dtype);
  }

 private:
  Array copy_;
};

/// Fills `to`, of float or double, from contiguous elements.
template <class Real>
void read_numbers(const void* from, DType dtype, std::span<Real> to);

/// The reverse. An integer type must be able to hold the numbers.
void write_numbers(std::span<const float> from, DType dtype, void* to);

/// A row of a matrix, less its zero point if there are any.
void read_row(const HostArray& matrix, std::span<const int32_t> zero_points, int64_t row,
              std::span<float> to);

}  // namespace sievelet

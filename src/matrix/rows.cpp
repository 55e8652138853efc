#include "matrix/rows.hpp"

#include <cstdlib>
#include <type_traits>

#include "core/interruption.hpp"

namespace sievelet {
namespace {

/// Calls `loop` with the type as a constant if weights have it, so that the loop vectorises.
template <class Loop>
void with_type(DType dtype, const Loop& loop) {
  switch (dtype) {
    case DType::float32: return loop(std::integral_constant<DType, DType::float32>());
    case DType::float16: return loop(std::integral_constant<DType, DType::float16>());
    case DType::bfloat16: return loop(std::integral_constant<DType, DType::bfloat16>());
    case DType::int8: return loop(std::integral_constant<DType, DType::int8>());
    case DType::uint8: return loop(std::integral_constant<DType, DType::uint8>());
    default: return loop(dtype);
  }
}

}  // namespace

HostArray::HostArray(const View& source) : View(source) {
  // Copying rows that overlap finds out at once whether there is memory for a job of their size.
  const bool has_own_rows = shape.rank() < 2 || std::abs(strides[-2]) >= shape[-1];
  if (!device.is_cuda() && shape.elements() > 0 && strides[-1] == 1 && has_own_rows) return;
  copy_ = Array::copy_of(source);
  View::operator=(copy_);
}

template <class Real>
void read_numbers(const void* from, DType dtype, std::span<Real> to) {
  check_interruption();  // packing and pruning come here for every row
  with_type(dtype, [from, to](auto type) {
    for (int64_t i = 0; i < std::ssize(to); ++i) to[i] = load_as<Real>(from, type, i);
  });
}

template void read_numbers(const void*, DType, std::span<float>);
template void read_numbers(const void*, DType, std::span<double>);

void write_numbers(std::span<const float> from, DType dtype, void* to) {
  with_type(dtype, [from, to](auto type) {
    for (int64_t i = 0; const float number : from) store_as(to, type, i++, number);
  });
}

void read_row(const HostArray& matrix, std::span<const int32_t> zero_points, int64_t row,
              std::span<float> to) {
  read_numbers(matrix.row(row), matrix.dtype, to);
  if (zero_points.empty() || zero_points[row] == 0) return;
  const auto zero_point = static_cast<float>(zero_points[row]);
  for (float& number : to) number -= zero_point;
}

}  // namespace sievelet

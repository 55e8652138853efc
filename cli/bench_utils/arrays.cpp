#include "bench_utils/arrays.hpp"

#include <cmath>

#include "core/checks.hpp"

namespace sievelet::bench_utils {

Array converted(const View& array, DType dtype, Device device) {
  const Array from = Array::copy_of(array);
  const Array to(dtype, array.shape);
  for (int64_t i = 0, end = array.shape.elements(); i < end; ++i) {
    const auto value = load_as<double>(from.data, from.dtype, i);
    if (overflows(value, dtype))
      fail("holds ", value, "; expected values that ", dtype, " can hold");
    store_as(to.data, dtype, i, value);
  }
  return Array::copy_of(to, device);
}

bool is_product(const View& w, const View& x, const View& y) {
  const Array left = Array::copy_of(w);
  const Array right = Array::copy_of(x.transposed());
  const Array result = Array::copy_of(y);
  const int64_t depth = w.shape[1];
  const int64_t tokens = y.shape[1];
  const int64_t stride = y.shape.elements() * depth / 300'000'000 * 2 + 1;
  const double rounding = y.dtype == DType::float16 ? 0x1p-11 : 0x1p-24;
  for (int64_t at = 0, end = y.shape.elements(); at < end; at += stride) {
    double sum = 0;
    double size = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double term = load_as<double>(left.data, left.dtype, at / tokens * depth + k) *
                          load_as<double>(right.data, right.dtype, at % tokens * depth + k);
      sum += term;
      size += std::abs(term);
    }
    const double error = std::abs(load_as<double>(result.data, result.dtype, at) - sum);
    if (!(error <= rounding * std::abs(sum) + 2e-6 * size + 1e-7)) return false;
  }
  return true;
}

}  // namespace sievelet::bench_utils

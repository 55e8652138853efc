#pragma once

#include <random>

#include "core/numbers.hpp"
#include "sievelet/sievelet.hpp"

namespace sievelet::test {

/// Small whole numbers, whose products every type holds exactly. Bytes take their whole range.
inline Array random_array(DType dtype, const Shape& shape) {
  static std::mt19937 random(7);
  std::uniform_int_distribution<int> pick(is_byte(dtype) ? lowest_of(dtype) : -4,
                                          is_byte(dtype) ? highest_of(dtype) : 4);
  Array array(dtype, shape);
  for (int64_t i = 0; i < shape.elements(); ++i) store_as(array.data, dtype, i, pick(random));
  return array;
}

/// Sets all but about a third of each strip's columns to `zero`.
inline void thin_out(const Array& weight, int vector, int zero = 0) {
  for (int64_t i = 0; i < weight.shape.elements(); ++i) {
    const int64_t strip = i / weight.shape[1] / vector;
    const int64_t column = i % weight.shape[1];
    if ((strip * 7919 + column * column * 31 + column) % 11 > strip % 7) {
      store_as(weight.data, weight.dtype, i, zero);
    }
  }
}

inline std::vector<double> values_of(const View& view) {
  const Array host = Array::copy_of(view);
  std::vector<double> values(host.shape.elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_as<double>(host.data, host.dtype, i);
  }
  return values;
}

/// `(x - x_zero) * transpose(w - w_zero)`, in plain loops.
inline std::vector<double> product_of(const View& x, const View& w, int x_zero = 0,
                                      int w_zero = 0) {
  const auto left = values_of(x);
  const auto right = values_of(w);
  const int64_t depth = w.shape[1];
  std::vector<double> sums;
  for (int64_t token = 0; token < x.shape[0]; ++token) {
    for (int64_t feature = 0; feature < w.shape[0]; ++feature) {
      double& sum = sums.emplace_back(0);
      for (int64_t k = 0; k < depth; ++k) {
        sum += (left[token * depth + k] - x_zero) * (right[feature * depth + k] - w_zero);
      }
    }
  }
  return sums;
}

/// Of exactly this size, and full of set bits.
inline Array dirty_workspace(size_t bytes, Device device = Device::cpu()) {
  const std::vector<uint8_t> dirt(bytes, 0xFF);
  return Array::copy_of({dirt.data(), DType::uint8, {std::ssize(dirt)}}, device);
}

}  // namespace sievelet::test

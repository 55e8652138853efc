#pragma once

#include <optional>

#include "sievelet/view.hpp"

namespace sievelet {

/// A number, or an array that broadcasts as in numpy.
struct Parameter {
  double number = 0;
  std::optional<View> array;

  Parameter(double value) : number(value) {}
  Parameter(const View& values) : array(values) {}
};

/// int8 or uint8 values that stand for `(values - zero_point) * scale`.
struct Quantized {
  View values;
  Parameter scale = 1;       ///< float32; `[M, 1]` gives each row of `[M, K]` its own
  Parameter zero_point = 0;  ///< int8, uint8 or int32
};

/// A number, an array or a `Quantized`.
struct Operand {
  Parameter values = 0;
  Parameter scale = 1;
  Parameter zero_point = 0;

  Operand() = default;
  Operand(double number) : values(number) {}
  Operand(const View& array) : values(array) {}
  Operand(const Quantized& quantized)
      : values(quantized.values), scale(quantized.scale), zero_point(quantized.zero_point) {}
};

}  // namespace sievelet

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
  /// Zero, or the block size of a rotation: each block of this many elements along the last axis
  /// was multiplied by a normalized Hadamard matrix before it was quantized. That spreads outliers
  /// over their block. A power of two from 2 to 512 that divides the axis.
  int rotation = 0;
};

/// A number, an array or a `Quantized`.
struct Operand {
  Parameter values = 0;
  Parameter scale = 1;
  Parameter zero_point = 0;
  int rotation = 0;

  Operand() = default;
  Operand(double number) : values(number) {}
  Operand(const View& array) : values(array) {}
  Operand(const Quantized& quantized)
      : values(quantized.values),
        scale(quantized.scale),
        zero_point(quantized.zero_point),
        rotation(quantized.rotation) {}
};

}  // namespace sievelet

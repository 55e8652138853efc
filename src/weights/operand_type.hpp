// What the entries of a product's operand are, apart from where they lie.
#pragma once

#include "core/numbers.hpp"
#include "sievelet/pattern.hpp"

namespace sievelet {

/// The granularity of an operand's scales and zero points.
enum class Scaling : uint8_t { none, per_row };

struct OperandType {
  DType element = DType::float32;  ///< as stored: uint8 weights are shifted to int8
  Scaling scaling = Scaling::none;
  bool has_zero_points = false;
  Pattern pattern = Pattern::dense;
  int vector = 0;  ///< the height of a strip, for `column_vectors`

  /// Of a dense weight that the user gives as `dtype`.
  static constexpr OperandType of(DType dtype) {
    switch (dtype) {
      case DType::int8:
      case DType::uint8: return {DType::int8, Scaling::per_row};
      case DType::float16:
      case DType::bfloat16:
      case DType::float32: return {dtype, Scaling::none};
      case DType::boolean:
      case DType::int32:
      case DType::int64:
      case DType::float64: break;  // which `pack` refuses
    }
    return {dtype};
  }

  [[nodiscard]] constexpr int element_bytes() const { return size_of(element); }

  [[nodiscard]] constexpr DType accumulator() const {
    switch (element) {
      case DType::boolean:
      case DType::int8:
      case DType::uint8:
      case DType::int32:
      case DType::int64: return DType::int32;
      case DType::float16:
      case DType::bfloat16:
      case DType::float32:
      case DType::float64: break;
    }
    return DType::float32;
  }

  [[nodiscard]] constexpr bool has_scales() const {
    switch (scaling) {
      case Scaling::none: return false;
      case Scaling::per_row: break;
    }
    return true;
  }
};

}  // namespace sievelet

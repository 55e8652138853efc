#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace sievelet {

/// The type of an array's elements.
enum class DType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
};

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::int8:
    case DType::uint8: return 1;
    case DType::float16:
    case DType::bfloat16: return 2;
    case DType::int32:
    case DType::float32: return 4;
    default: return 8;
  }
}

/// The name that numpy and PyTorch use, such as "float16".
std::string_view name_of(DType dtype);
/// The inverse of `name_of`. It throws for an unknown name.
DType dtype_named(std::string_view name);

std::ostream& operator<<(std::ostream& stream, DType dtype);

}  // namespace sievelet

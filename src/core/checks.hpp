// Argument checks. Each message names the argument, what came and what would do.
#pragma once

#include <cmath>
#include <initializer_list>
#include <string_view>

#include "core/errors.hpp"
#include "core/numbers.hpp"
#include "sievelet/operand.hpp"

namespace sievelet {

/// Kernels count rows and columns in 32 bits, with room to round up to a tile.
inline constexpr int64_t max_extent = (int64_t{1} << 31) - 1024;

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes float_types = {DType::float32, DType::float16, DType::bfloat16};
inline constexpr DTypes byte_types = {DType::int8, DType::uint8};
inline constexpr DTypes operand_types = {DType::float32, DType::float16, DType::bfloat16,
                                         DType::int8, DType::uint8};
inline constexpr DTypes real_types = {DType::float32, DType::float16, DType::bfloat16,
                                      DType::float64};
inline constexpr DTypes index_types = {DType::int64, DType::int32};

void check_dtype(std::string_view name, DType dtype, DTypes allowed);
void check_shape(std::string_view name, const Shape& shape, const Shape& expected);
void check_broadcasts_to(std::string_view name, const Shape& shape, const Shape& target);

/// That the last axis, and the others taken together, are within `max_extent`.
void check_extents(std::string_view name, const Shape& shape);

/// The element type, the device, and that elements start at a multiple of their size.
void check_array(std::string_view name, const View& view, DTypes allowed, Device device);

/// As `check_array`, and that the shape is `shape` and no axis repeats one element.
void check_output(std::string_view name, const View& view, DTypes allowed, Device device,
                  const Shape& shape);

/// That `output` shares no memory with `input`, unless both are the same elements in the same
/// order and `in_place` allows that.
void check_apart(std::string_view input_name, const View& input, const View& output, bool in_place);

/// A scale and zero point for values of type `dtype`; arrays must be on `device`.
void check_grid(std::string_view name, const Parameter& scale, const Parameter& zero_point,
                DType dtype, Device device);

/// An array or a `Quantized` whose parameters broadcast to its values.
void check_operand(std::string_view name, const Operand& operand, DTypes allowed, Device device);

/// The values of an operand that must not be a number.
const View& array_of(std::string_view name, const Operand& operand);

/// Whether a finite number becomes infinite in `dtype`.
inline bool overflows(double number, DType dtype) {
  const float least = dtype == DType::float16    ? 65520
                      : dtype == DType::bfloat16 ? 0x1.FFp127F
                                                 : infinity;
  const bool narrows = is_half(dtype) || dtype == DType::float32;
  return narrows && std::abs(static_cast<float>(number)) >= least && std::isfinite(number);
}

/// That `vector` is a power of two up to 128.
void check_vector(int vector);

}  // namespace sievelet

#pragma once

#include <cstddef>

#include "sievelet/context.hpp"
#include "sievelet/operand.hpp"

namespace sievelet {

/// Writes `saturate(round_half_even(x / q.scale) + q.zero_point)` to `q.values`. With
/// `q.rotation`, x is rotated first, in float32.
void quantize(const Context& context, const View& x, const Quantized& q);

/// As `quantize`, but first computes `q.scale` from `x`: one for each element of that array, over
/// the axes along which it broadcasts. Where `q.zero_point` is an array too, it is computed as in
/// ONNX's DynamicQuantizeLinear; where it is a number, the range is symmetric about zero.
void quantize_dynamic(const Context& context, const View& x, const Quantized& q);
/// Workspace bytes for `quantize_dynamic` without a rotation. No data is read.
std::size_t quantize_dynamic_workspace(const View& x);
/// The same for a `q` with this rotation.
std::size_t quantize_dynamic_workspace(const View& x, int rotation);

/// Writes `(q.values - q.zero_point) * q.scale` to `y`, with any rotation undone.
void dequantize(const Context& context, const Quantized& q, const View& y);

/// Copies `x` to `y`, rounding between float32, float16 and bfloat16.
void convert(const Context& context, const View& x, const View& y);

}  // namespace sievelet

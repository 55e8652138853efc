// The row kernels: a norm or an activation, a rotation and a quantization, in one pass over the
// last axis. `RowwiseJob` has the formulas.
#pragma once

#include <optional>

#include "plan/rowwise.hpp"
#include "sievelet/context.hpp"
#include "sievelet/epilogue.hpp"

namespace sievelet {

/// The other inputs broadcast to `x`, and the outputs have its shape.
struct RowwiseCall {
  View x;
  std::optional<View> residual = {};

  std::optional<Activation> activation = {};
  std::optional<View> up = {};

  Norm norm = Norm::none;
  double eps = 0;
  std::optional<View> weight = {};
  std::optional<View> bias = {};
  std::optional<View> scale = {};
  std::optional<View> shift = {};

  std::optional<View> sum_out = {};
  std::optional<View> out = {};
  /// Its parameters are constant along a row. With float values it is only rotated.
  std::optional<Quantized> quantized = {};
  bool is_dynamic = false;  ///< whether the scales of `quantized` are an output too

  void check(Device device) const;
  /// For arguments that would pass `check`. `x` may also be bytes, to which the parameters of
  /// `quantized` then belong.
  void run(const Context& context) const;
};

/// A thread block has a row to itself, so very short or very long ones would leave threads idle.
constexpr bool fills_row_kernel(int64_t columns) { return columns >= 32 && columns <= 1 << 16; }

/// Whether writing such rows feature-major is cheaper than a pass that transposes them. A thread
/// block takes 16 or 32 rows then, and with wider ones it computes too few of them at a time.
constexpr bool transposes_rows_fast(int64_t columns) { return columns % 8 == 0 && columns <= 1024; }

void check_eps(double eps);

/// That `rotation` is zero, or a block size that suits the last axis of `shape`.
void check_rotation(std::string_view name, int rotation, const Shape& shape);

/// As `check_rotation`, and that a rotated array's parameters do not vary along that axis.
void check_rotated(std::string_view name, const Operand& operand);

/// "rotation 64" or "no rotation".
std::string describe_rotation(int rotation);

}  // namespace sievelet

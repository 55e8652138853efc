#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "sievelet/context.hpp"
#include "sievelet/epilogue.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// The optional arguments of `linear` and `spmm`.
struct ProductOptions {
  std::optional<View> bias = {};  ///< `[N]`
  Epilogue epilogue = {};
  bool transpose_out = false;  ///< exchanges the result's last two axes
};

/// `y = epilogue(x * transpose(w) + bias)`, from `[..., K]` to `[..., N]`.
///
/// Integer weights take a `Quantized` x, or a float one, which is quantized per token; float
/// weights take an x of their own type. An int32 `y` gets the exact sums, an int8 or uint8 one
/// the values of a last `quantize` step. `y` may be an operand of the epilogue, but not `x`.
void linear(const Context& context, const Operand& x, const Weight& w, const View& y,
            const ProductOptions& options = {});

/// The same product feature-major, from `[..., K, T]` to `[..., N, T]`.
void spmm(const Context& context, const Weight& w, const Operand& x, const View& y,
          const ProductOptions& options = {});

/// Workspace bytes for this call and for any like it with fewer tokens. No data is read.
std::size_t linear_workspace(const Operand& x, const Weight& w, const ProductOptions& options = {});
/// As `linear_workspace`, for `spmm`.
std::size_t spmm_workspace(const Weight& w, const Operand& x, const ProductOptions& options = {});

/// The kernels that the call would launch, and why. No data is read.
std::string explain_linear(const Operand& x, const Weight& w, const ProductOptions& options = {});
/// As `explain_linear`, for `spmm`.
std::string explain_spmm(const Weight& w, const Operand& x, const ProductOptions& options = {});

}  // namespace sievelet

#pragma once

#include <optional>

#include "sievelet/view.hpp"

namespace sievelet::bench_utils {

/// cuBLAS's time in µs for dense `w [N, K]` times `x [K, T]`, or with `token_major` `x [T, K]`,
/// both float16 or float32. Empty without a GPU, or where cuBLAS is not installed: it is never
/// linked.
std::optional<double> cublas_us(Device device, const View& w, const View& x,
                                bool token_major = false);

}  // namespace sievelet::bench_utils

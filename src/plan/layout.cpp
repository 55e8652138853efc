#include "plan/layout.hpp"

#include <algorithm>

namespace sievelet {

FormatChoice choose_format(Architecture architecture, DType dtype, int vector, double widening) {
  const bool on_cpu = architecture == Architecture::cpu;
  if (vector == 0 && is_byte(dtype)) return {on_cpu ? Format::panels : Format::blocks, 0};
  if (vector == 0) vector = 128;
  if (on_cpu) return {Format::strips, vector};

  // Tensor cores multiply a kept entry about six times as fast as the CUDA cores, padding counted.
  constexpr double tensor_core_gain = 6;
  const bool too_scattered = vector == 1 || (vector < 8 && widening > tensor_core_gain);
  if (dtype == DType::float32 || (is_half(dtype) && too_scattered)) return {Format::strips, 1};

  // `wgmma` cannot read 8-bit activations whose tokens are contiguous.
  if (architecture == Architecture::sm90 && is_half(dtype) && vector >= gather::features) {
    return {Format::gather, vector};
  }
  return {Format::bands, std::clamp(vector, 8, bands::features)};
}

}  // namespace sievelet

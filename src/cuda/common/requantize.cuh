#pragma once

#include "core/arithmetic.hpp"
#include "cuda/common/pieces.cuh"

namespace sievelet::cuda {

/// A fused epilogue's last `quantize`, which leaves each piece's bytes in its first two words.
template <int Count>
SIEVELET_DEVICE void requantize(const Program& program, float (&values)[Count]) {
  const float scale = program.fused.scale;
  const float reciprocal = program.fused.reciprocal;
  const float reach = grid_reach * scale;
#pragma unroll
  for (float& value : values) value = exact_quotient(bounded(value, reach), scale, reciprocal);
  with_dtype<DType::int8, DType::uint8>(program.out.dtype, [&](auto to) {
    const auto encode_all = [&](int zero_point) {
#pragma unroll
      for (int i = 0; i < Count; i += piece) encode<decltype(to)::value>(values + i, zero_point);
    };
    // Without a zero point, one instruction rounds and packs two values.
    program.fused.zero_point == 0 ? encode_all(0) : encode_all(int(program.fused.zero_point));
  });
}

}  // namespace sievelet::cuda

// Moving a piece, eight consecutive elements of a row, between memory and float32 registers.
// Fetching and decoding are apart, so that work can go between a load and its first use.
#pragma once

#include "core/program.hpp"
#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// Eight floats, or the bytes of a piece in as many of the first words as they need.
using Piece = float[piece];

SIEVELET_DEVICE uint32_t word(float bits) { return __float_as_uint(bits); }

template <int Size>
using Unsigned =
    std::conditional_t<Size == 1, uint8_t, std::conditional_t<Size == 2, uint16_t, uint32_t>>;

/// Calls `body` with the size of `dtype`, which is 1, 2 or 4, as a compile-time constant.
template <class Body>
SIEVELET_DEVICE void with_size(DType dtype, Body body) {
  if (is_half(dtype)) return body(std::integral_constant<int, 2>());
  if (is_byte(dtype)) return body(std::integral_constant<int, 1>());
  body(std::integral_constant<int, 4>());
}

template <int Size>
SIEVELET_DEVICE void fetch_aligned(const void* data, int64_t offset, float* bytes) {
  const auto* from = in_global(static_cast<const Unsigned<Size>*>(data) + offset);
  if constexpr (Size == 1) {
    const float2 words = *reinterpret_cast<const float2*>(from);
    bytes[0] = words.x, bytes[1] = words.y;
  } else {
#pragma unroll
    for (int i = 0; i < Size / 2; ++i, bytes += 4) {
      const float4 words = reinterpret_cast<const float4*>(from)[i];
      bytes[0] = words.x, bytes[1] = words.y, bytes[2] = words.z, bytes[3] = words.w;
    }
  }
}

/// Reads only the first `count` elements, and repeats the last of them.
template <int Size>
SIEVELET_DEVICE void fetch_strided(const void* data, int64_t offset, int64_t stride, int count,
                                   float* bytes) {
  const auto* from = static_cast<const Unsigned<Size>*>(data) + offset;
  uint32_t words[2 * Size] = {};
#pragma unroll
  for (int i = 0; i < piece; ++i) {
    words[i * Size / 4] |= uint32_t{*in_global(from)} << (i * Size % 4 * 8);
    if (i + 1 < count) from += stride;
  }
#pragma unroll
  for (int i = 0; i < 2 * Size; ++i) bytes[i] = __uint_as_float(words[i]);
}

/// Turns a piece's bytes into its values, in place.
template <DType From>
SIEVELET_DEVICE void decode(float* values) {
#pragma unroll
  for (int i = piece - 1; i >= 0; --i) {
    constexpr int size = size_of(From);
    const uint32_t bits = word(values[i * size / 4]) >> (i * size % 4 * 8);
    if constexpr (From == DType::float16) values[i] = from_float16(uint16_t(bits));
    if constexpr (From == DType::bfloat16) values[i] = from_bfloat16(uint16_t(bits));
    if constexpr (From == DType::int8) values[i] = float(int32_t(int8_t(bits)));
    if constexpr (From == DType::uint8) values[i] = float(int32_t(bits & 0xFF));
    if constexpr (From == DType::int32) values[i] = float(int32_t(bits));
  }
}

template <int Pieces>
SIEVELET_DEVICE void decode(DType dtype, float* values) {
  if (dtype == DType::float32) return;
  with_dtype<DType::float16, DType::bfloat16, DType::int8, DType::uint8, DType::int32>(
      dtype, [&](auto from) {
#pragma unroll
        for (int i = 0; i < Pieces; ++i) decode<decltype(from)::value>(values + i * piece);
      });
}

template <DType To>
SIEVELET_DEVICE uint32_t encode_pair(float low, float high) {
  uint32_t bits;
  if constexpr (To == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

/// Turns a piece's values into its bytes, in place. Integers are rounded, with NaN as zero; then
/// they get the zero point, and saturate.
template <DType To>
SIEVELET_DEVICE void encode(float* values, int zero_point = 0) {
  constexpr int words = is_byte(To) ? 2 : 4;
#pragma unroll
  for (int i = 0; i < words; ++i) {
    const float* v = values + i * piece / words;
    uint32_t bits = 0;
    if constexpr (is_half(To)) {
      bits = encode_pair<To>(v[0], v[1]);
    } else {
#pragma unroll
      for (int pair = 2; pair >= 0; pair -= 2) {
        const int low = __float2int_rn(v[pair]) + zero_point;
        const int high = __float2int_rn(v[pair + 1]) + zero_point;
        if constexpr (To == DType::int8) {
          asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(bits) : "r"(high), "r"(low));
        } else {
          asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(bits) : "r"(high), "r"(low));
        }
      }
    }
    values[i] = __uint_as_float(bits);
  }
}

template <int Size>
SIEVELET_DEVICE void put_aligned(void* data, int64_t offset, const float* bytes) {
  auto* to = in_global(static_cast<Unsigned<Size>*>(data) + offset);
  if constexpr (Size == 1) {
    *reinterpret_cast<float2*>(to) = {bytes[0], bytes[1]};
  } else {
#pragma unroll
    for (int i = 0; i < Size / 2; ++i, bytes += 4) {
      reinterpret_cast<float4*>(to)[i] = {bytes[0], bytes[1], bytes[2], bytes[3]};
    }
  }
}

template <int Size>
SIEVELET_DEVICE void put_strided(void* data, int64_t offset, int64_t stride, int count,
                                 const float* bytes) {
  auto* to = static_cast<Unsigned<Size>*>(data) + offset;
#pragma unroll
  for (int i = 0; i < piece; ++i, to += stride) {
    const auto element = Unsigned<Size>(word(bytes[i * Size / 4]) >> (i * Size % 4 * 8));
    if (i < count) *in_global(to) = element;
  }
}

/// The first `count` elements of a piece of a source whose elements have `Size` bytes.
template <int Size>
SIEVELET_DEVICE void fetch(const Source& source, int64_t offset, int count, float* bytes) {
  if (source.aligned && count == piece) return fetch_aligned<Size>(source.data, offset, bytes);
  fetch_strided<Size>(source.data, offset, source.column_stride, count, bytes);
}

SIEVELET_DEVICE void fill(Piece& values, float value) {
#pragma unroll
  for (float& each : values) each = value;
}

}  // namespace sievelet::cuda

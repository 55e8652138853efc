// Integer helpers and the 16-bit float formats, for host and device code alike.
#pragma once

#include <cstdint>

#include "sievelet/dtype.hpp"

#ifdef __CUDACC__
#define SIEVELET_INLINE __host__ __device__ __forceinline__
#else
#define SIEVELET_INLINE __attribute__((always_inline)) inline
#endif

#ifdef __CUDA_ARCH__
#define SIEVELET_UNROLL _Pragma("unroll")
#else
#define SIEVELET_UNROLL
#endif

namespace sievelet {

using std::int16_t;
using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float infinity = __builtin_huge_valf();

template <class A, class B>
SIEVELET_INLINE constexpr auto ceil_div(A value, B step) {
  return (value + step - 1) / step;
}

template <class A, class B>
SIEVELET_INLINE constexpr auto round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

template <class To, class From>
SIEVELET_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

SIEVELET_INLINE constexpr bool is_half(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16;
}

SIEVELET_INLINE constexpr bool is_byte(DType dtype) {
  return dtype == DType::int8 || dtype == DType::uint8;
}

SIEVELET_INLINE constexpr int lowest_of(DType byte) { return byte == DType::int8 ? -128 : 0; }
SIEVELET_INLINE constexpr int highest_of(DType byte) { return lowest_of(byte) + 255; }

SIEVELET_INLINE float from_bfloat16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

SIEVELET_INLINE uint16_t to_bfloat16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return static_cast<uint16_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : nearest_even);
}

SIEVELET_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t magnitude = bits & 0x7FFFU;
  const auto subnormal = bits_as<uint32_t>(static_cast<float>(int32_t(magnitude)) * 0x1p-24F);
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224U : 112U) << 23);
  return bits_as<float>((magnitude < 0x400 ? subnormal : rebiased) | (bits & 0x8000U) << 16);
#endif
}

SIEVELET_INLINE uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  // Adding one half leaves a subnormal's digits, rounded by the adder, in the low bits.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5F) - 0x3F000000;
  const uint32_t normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < (113U << 23) ? subnormal : normal;
  const uint32_t beyond = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  return static_cast<uint16_t>((magnitude < (143U << 23) ? finite : beyond) |
                               (bits >> 16 & 0x8000));
#endif
}

/// Element `index` of an array of any type.
template <class T = float>
SIEVELET_INLINE T load_as(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::float32: return T(static_cast<const float*>(data)[index]);
    case DType::float16: return T(from_float16(static_cast<const uint16_t*>(data)[index]));
    case DType::bfloat16: return T(from_bfloat16(static_cast<const uint16_t*>(data)[index]));
    case DType::float64: return T(static_cast<const double*>(data)[index]);
    case DType::int64: return T(static_cast<const int64_t*>(data)[index]);
    case DType::int32: return T(static_cast<const int32_t*>(data)[index]);
    case DType::int8: return T(static_cast<const int8_t*>(data)[index]);
    default: return T(static_cast<const uint8_t*>(data)[index]);
  }
}

/// Writes element `index` of an array of any type. An integer type must be able to hold `value`.
template <class T>
SIEVELET_INLINE void store_as(void* data, DType dtype, int64_t index, T value) {
  switch (dtype) {
    case DType::float32: static_cast<float*>(data)[index] = float(value); break;
    case DType::float16: static_cast<uint16_t*>(data)[index] = to_float16(float(value)); break;
    case DType::bfloat16: static_cast<uint16_t*>(data)[index] = to_bfloat16(float(value)); break;
    case DType::float64: static_cast<double*>(data)[index] = double(value); break;
    case DType::int64: static_cast<int64_t*>(data)[index] = int64_t(value); break;
    case DType::int32: static_cast<int32_t*>(data)[index] = int32_t(value); break;
    default: static_cast<uint8_t*>(data)[index] = uint8_t(int32_t(value));
  }
}

}  // namespace sievelet

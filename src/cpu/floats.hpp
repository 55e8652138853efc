// Runs of elements to and from float32. Inlined into each vector target, where they vectorise.
#pragma once

#include "core/arithmetic.hpp"

namespace sievelet::cpu {

template <DType From>
SIEVELET_INLINE void read_run(const void* data, int64_t offset, int64_t stride, int64_t count,
                              float* __restrict to) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = load_as(data, From, offset + i);
  } else if (stride == 0) {
    const float value = load_as(data, From, offset);
    for (int64_t i = 0; i < count; ++i) to[i] = value;
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = load_as(data, From, offset + i * stride);
  }
}

SIEVELET_INLINE void read_floats(const void* data, DType dtype, int64_t offset, int64_t stride,
                                 int64_t count, float* to) {
  switch (dtype) {
    case DType::float16: return read_run<DType::float16>(data, offset, stride, count, to);
    case DType::bfloat16: return read_run<DType::bfloat16>(data, offset, stride, count, to);
    case DType::int8: return read_run<DType::int8>(data, offset, stride, count, to);
    case DType::uint8: return read_run<DType::uint8>(data, offset, stride, count, to);
    case DType::int32: return read_run<DType::int32>(data, offset, stride, count, to);
    default: return read_run<DType::float32>(data, offset, stride, count, to);
  }
}

/// Bytes must be whole numbers already, and saturate. An int32 gets the float's bits.
template <DType To>
SIEVELET_INLINE void write_one(void* data, int64_t offset, float value) {
  if constexpr (To == DType::int32) {
    static_cast<int32_t*>(data)[offset] = bits_as<int32_t>(value);
  } else if constexpr (is_byte(To)) {
    const float above = value > lowest_of(To) ? value : lowest_of(To);
    store_as(data, To, offset, above < highest_of(To) ? above : highest_of(To));
  } else {
    store_as(data, To, offset, value);
  }
}

template <DType To>
SIEVELET_INLINE void write_run(void* data, int64_t offset, int64_t stride, int64_t count,
                               const float* __restrict from) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) write_one<To>(data, offset + i, from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) write_one<To>(data, offset + i * stride, from[i]);
  }
}

SIEVELET_INLINE void write_floats(void* data, DType dtype, int64_t offset, int64_t stride,
                                  int64_t count, const float* from) {
  switch (dtype) {
    case DType::float16: return write_run<DType::float16>(data, offset, stride, count, from);
    case DType::bfloat16: return write_run<DType::bfloat16>(data, offset, stride, count, from);
    case DType::int8: return write_run<DType::int8>(data, offset, stride, count, from);
    case DType::uint8: return write_run<DType::uint8>(data, offset, stride, count, from);
    case DType::int32: return write_run<DType::int32>(data, offset, stride, count, from);
    default: return write_run<DType::float32>(data, offset, stride, count, from);
  }
}

}  // namespace sievelet::cpu

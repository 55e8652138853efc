// The instructions of sm_80 that C++ cannot spell. Shared memory goes by 32-bit address.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "core/numbers.hpp"

#define SIEVELET_DEVICE __device__ __forceinline__

namespace sievelet::cuda {

inline constexpr unsigned all_lanes = 0xFFFFFFFF;

SIEVELET_DEVICE int lane_index() { return threadIdx.x & 31; }

/// The shuffle tells the compiler that the whole warp agrees.
SIEVELET_DEVICE int warp_index() { return __shfl_sync(all_lanes, threadIdx.x / 32, 0); }

/// A block's dynamic shared memory, aligned for the 128-byte swizzle.
SIEVELET_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return dynamic_shared;
}

SIEVELET_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The address of `shared_memory()`, for whole warps. The shuffle keeps it in a register: otherwise
/// the compiler derives it anew, slowly, within the main loops.
SIEVELET_DEVICE uint32_t shared_base() {
  return __shfl_sync(all_lanes, shared_address(shared_memory()), 0);
}

SIEVELET_DEVICE uint32_t read_byte(uint32_t address) {
  uint32_t byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
  return byte;
}

SIEVELET_DEVICE uint32_t read_half_word(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

SIEVELET_DEVICE uint32_t read_word(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

SIEVELET_DEVICE uint2 read_pair(uint32_t address) {
  uint2 words;
  asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

SIEVELET_DEVICE uint4 read_words(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

SIEVELET_DEVICE void write_half_word(uint32_t address, uint32_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

SIEVELET_DEVICE void write_word(uint32_t address, uint32_t bits) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

SIEVELET_DEVICE void write_pair(uint32_t address, uint32_t low, uint32_t high) {
  asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(address), "r"(low), "r"(high) : "memory");
}

SIEVELET_DEVICE void write_words(uint32_t address, const uint32_t* four) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(four[0]), "r"(four[1]),
               "r"(four[2]), "r"(four[3])
               : "memory");
}

/// A pointer out of a table, marked so that it is not accessed as a generic one.
template <class T>
SIEVELET_DEVICE T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// Calls `body` with `index`, which is below `Count`, as a compile-time constant.
template <int Count, class Body>
SIEVELET_DEVICE void with_constant(int index, Body body) {
  if constexpr (Count > 1) {
    if (index < Count - 1) return with_constant<Count - 1>(index, body);
  }
  body(std::integral_constant<int, Count - 1>());
}

/// Calls `body` with each number below `Count` in turn, as a compile-time constant.
template <int Count, class Body>
SIEVELET_DEVICE void for_constants(Body body) {
  if constexpr (Count > 1) for_constants<Count - 1>(body);
  body(std::integral_constant<int, Count - 1>());
}

/// A copy that the compiler cannot merge with one of another `Tag`. Merged branches would index
/// the accumulators at run time, which moves them from registers to memory.
template <int Tag>
SIEVELET_DEVICE float distinct_copy(uint32_t bits) {
  float copy;
  asm volatile("mov.b32 %0, %1; // %2" : "=f"(copy) : "r"(bits), "n"(Tag));
  return copy;
}

/// As `distinct_copy`, from an int32 to its value.
template <int Tag>
SIEVELET_DEVICE float distinct_float(uint32_t bits) {
  float value;
  asm volatile("cvt.rn.f32.s32 %0, %1; // %2" : "=f"(value) : "r"(bits), "n"(Tag));
  return value;
}

/// Makes the compiler have `value` here, and forget how it came about.
template <class Word>
SIEVELET_DEVICE void pin(Word& value) {
  asm volatile("" : "+r"(value));
}

/// As `pin`, for a whole warp, and opaque to the assembler too, which would rather derive a value
/// anew in each turn of a loop.
SIEVELET_DEVICE int kept_in_register(int value) {
  return __shfl_sync(all_lanes, value, lane_index());
}

// Programmatic dependent launch: on Hopper a kernel starts while the one before it drains.

SIEVELET_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Before this a kernel may read a packed weight, and must touch no other global memory.
SIEVELET_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

SIEVELET_DEVICE void prefetch_sector(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Asks the L2 for a range that starts at a multiple of 16 bytes; a ragged end is left out.
SIEVELET_DEVICE void prefetch_range(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes & ~15U));
#else
#pragma unroll 1
  for (uint32_t at = 0; at < bytes; at += 64) {
    prefetch_sector(static_cast<const char*>(address) + at);
  }
#endif
}

/// Starts copying 16 bytes, if `wanted`.
SIEVELET_DEVICE void copy_async(uint32_t to, const void* from, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

SIEVELET_DEVICE void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Starts copying 16 bytes, or writing zeros.
SIEVELET_DEVICE void copy_or_clear_async(uint32_t to, const void* from, bool clears) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(int{clears})
      : "memory");
}

/// Starts copying the first `bytes` of 16, and writing zeros in place of the others.
SIEVELET_DEVICE void copy_start_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

SIEVELET_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
SIEVELET_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Where the 128-byte swizzle puts the 16 bytes numbered `chunk` of a 128-byte row.
SIEVELET_DEVICE uint32_t swizzled(int row, int chunk) {
  return row * 128 + ((chunk ^ row) & 7) * 16;
}

/// Four 8 x 8 matrices of 16-bit elements; each lane gives the address of one row.
SIEVELET_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

SIEVELET_DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

/// Stores four 8 x 8 matrices of 16-bit elements; `address_of(matrix, row)` says where.
template <bool Transposed, class AddressOf>
SIEVELET_DEVICE void store_matrices(const uint32_t (&from)[4], AddressOf address_of) {
  const int lane = lane_index();
#if __CUDA_ARCH__ >= 900
#define SIEVELET_STORE(flavour)                                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" flavour                                   \
               ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address_of(lane / 8, lane % 8)), \
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])                    \
               : "memory")
  if constexpr (Transposed) SIEVELET_STORE(".trans");
  if constexpr (!Transposed) SIEVELET_STORE("");
#undef SIEVELET_STORE
#else
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint32_t pair = from[matrix];
    if constexpr (Transposed) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    write_word(address_of(matrix, lane / 4) + lane % 4 * 4, pair);
  }
#endif
}

/// Adds 16 tokens of type `X` times 8 features, over 32 bytes of K, to int32 or float32 sums.
template <DType X>
SIEVELET_DEVICE void mma(uint32_t* sums, const uint32_t (&x)[4], uint32_t w0, uint32_t w1) {
#define SIEVELET_MMA(dtype, spelling)                                                       \
  if constexpr (X == DType::dtype)                                                          \
  asm("mma.sync.aligned." spelling " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                          \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(w0), "r"(w1))
  SIEVELET_MMA(int8, "m16n8k32.row.col.s32.s8.s8.s32");
  SIEVELET_MMA(uint8, "m16n8k32.row.col.s32.u8.s8.s32");
  SIEVELET_MMA(float16, "m16n8k16.row.col.f32.f16.f16.f32");
  SIEVELET_MMA(bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32");
#undef SIEVELET_MMA
}

/// Adds 16 features of 2:4 weights times 8 tokens of type `X`, over 64 bytes of a token. For floats
/// `Selector` says which two threads of every four have the positions.
template <DType X, int Selector>
SIEVELET_DEVICE void mma_sparse(uint32_t* sums, const uint32_t (&w)[4], const uint32_t (&x)[4],
                                uint32_t positions) {
  static_assert(is_byte(X) || is_half(X));
#define SIEVELET_MMA(dtype, spelling)                                                           \
  if constexpr (X == DType::dtype)                                                              \
  asm("mma.sp::ordered_metadata.sync.aligned." spelling                                         \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"                \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                              \
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), \
        "r"(positions), "n"(Selector))
  SIEVELET_MMA(int8, "m16n8k64.row.col.s32.s8.s8.s32");
  SIEVELET_MMA(uint8, "m16n8k64.row.col.s32.s8.u8.s32");
  SIEVELET_MMA(float16, "m16n8k32.row.col.f32.f16.f16.f32");
  SIEVELET_MMA(bfloat16, "m16n8k32.row.col.f32.bf16.bf16.f32");
#undef SIEVELET_MMA
}

template <DType Value>
using DTypeConstant = std::integral_constant<DType, Value>;

/// Calls `body` with `dtype`, which is one of those listed, as a compile-time constant.
template <DType First, DType... Others, class Body>
SIEVELET_DEVICE void with_dtype(DType dtype, Body body) {
  if constexpr (sizeof...(Others) > 0) {
    if (dtype != First) return with_dtype<Others...>(dtype, body);
  }
  body(DTypeConstant<First>());
}

}  // namespace sievelet::cuda

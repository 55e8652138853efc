// `wgmma` with its A operand in registers.
#pragma once

#include "cuda/arch/mma_sm90.cuh"

namespace sievelet::cuda {

/// An operand whose rows are 32 bytes of K. The two halves of rows 4 to 7 of every 8 change places.
SIEVELET_DEVICE uint64_t swizzled_short_rows(uint32_t address) {
  return matrix_descriptor(address, 16, 256, false) | uint64_t{3} << 62;
}

/// Adds 64 tokens of type `X` times 64 features of int8 weights `b`, over 32 bytes of K, to 32
/// accumulators from `First` on. Each warp gives 16 tokens in `a`, as it would to `mma`, and must
/// leave those registers alone until a `wgmma_wait` has seen the product finish.
template <DType X, int First, int Count>
SIEVELET_DEVICE void wgmma_64_from_registers(uint32_t (&acc)[Count], const uint32_t (&a)[4],
                                             uint64_t b) {
  static_assert((X == DType::int8 || X == DType::uint8) && First + 32 <= Count);
#define SIEVELET_WGMMA_FROM_REGISTERS(dtype, spelling)                                         \
  if constexpr (X == DType::dtype)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32." spelling                          \
               ".s8 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19"    \
               ",%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1;" \
               : SIEVELET_ACC_32(First)                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  SIEVELET_WGMMA_FROM_REGISTERS(int8, "s8");
  SIEVELET_WGMMA_FROM_REGISTERS(uint8, "u8");
#undef SIEVELET_WGMMA_FROM_REGISTERS
}

}  // namespace sievelet::cuda

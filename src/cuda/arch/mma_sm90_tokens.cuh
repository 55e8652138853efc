// `wgmma` with 8-bit tokens as operand A, in registers.
#pragma once

#include "cuda/arch/mma_sm90.cuh"

namespace sievelet::cuda {

// As in `SIEVELET_WGMMA`, three operands come before the accumulators. The other two follow them.
#define SIEVELET_WGMMA_TOKENS(dtype, type, width, count, last_two)                            \
  if constexpr (X == DType::dtype && Width == width)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k32.s32." type                     \
               ".s8 {" SIEVELET_NAMES_##count "}, {%0, %1, " last_two "}, %2, 1;"             \
               : "+r"(tokens[0]), "+r"(tokens[1]), "+l"(weights), SIEVELET_ACC_##count(First) \
               : "r"(tokens[2]), "r"(tokens[3]))
#define SIEVELET_WGMMA_TOKENS_OF(dtype, type)               \
  SIEVELET_WGMMA_TOKENS(dtype, type, 64, 32, "%35, %36");   \
  SIEVELET_WGMMA_TOKENS(dtype, type, 128, 64, "%67, %68");  \
  SIEVELET_WGMMA_TOKENS(dtype, type, 192, 96, "%99, %100"); \
  SIEVELET_WGMMA_TOKENS(dtype, type, 256, 128, "%131, %132")

/// As `wgmma`, with each warp's 16 tokens as `load_matrices` leaves them. Those registers must not
/// be written until `wgmma_wait` has seen the product end.
template <DType X, int Width, int First = 0, int Count>
SIEVELET_DEVICE void wgmma_tokens(uint32_t (&acc)[Count], uint32_t (&tokens)[4], uint64_t weights) {
  static_assert(is_byte(X) && Width % 64 == 0 && Width > 0 && Width <= 256);
  static_assert(First + Width / 2 <= Count);
  SIEVELET_WGMMA_TOKENS_OF(int8, "s8");
  SIEVELET_WGMMA_TOKENS_OF(uint8, "u8");
}

}  // namespace sievelet::cuda

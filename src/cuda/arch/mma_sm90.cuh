// Hopper's asynchronous matrix products (`wgmma`), issued by a warpgroup of four warps.
#pragma once

#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// Describes an operand in shared memory. Adding `bytes >> 4` moves it along.
SIEVELET_DEVICE uint64_t matrix_descriptor(uint32_t address, uint32_t leading_bytes,
                                           uint32_t stride_bytes, bool swizzled) {
  return uint64_t{swizzled} << 62 | uint64_t{stride_bytes >> 4} << 32 | (leading_bytes >> 4) << 16 |
         (address & 0x3FFFF) >> 4;
}

/// An operand whose rows are 128 swizzled bytes of K.
SIEVELET_DEVICE uint64_t swizzled_rows(uint32_t address) {
  return matrix_descriptor(address, 16, 1024, true);
}

SIEVELET_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

SIEVELET_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
SIEVELET_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from reading the accumulators before `wgmma_wait`.
template <int Count>
SIEVELET_DEVICE void fence_operand(uint32_t (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

// The instruction names each of its registers. The three other operands come first, as if they
// were written to, so that their numbers do not depend on the width.
#define SIEVELET_NAMES_4 "%3,%4,%5,%6"
#define SIEVELET_NAMES_32                                    \
  "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18" \
  ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define SIEVELET_NAMES_64                                            \
  SIEVELET_NAMES_32                                                  \
  ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50" \
  ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define SIEVELET_NAMES_96                                            \
  SIEVELET_NAMES_64                                                  \
  ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82" \
  ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define SIEVELET_NAMES_128                                                          \
  SIEVELET_NAMES_96                                                                 \
  ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114" \
  ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define SIEVELET_ACC_4(i) "+r"(acc[i]), "+r"(acc[i + 1]), "+r"(acc[i + 2]), "+r"(acc[i + 3])
#define SIEVELET_ACC_16(i) \
  SIEVELET_ACC_4(i), SIEVELET_ACC_4(i + 4), SIEVELET_ACC_4(i + 8), SIEVELET_ACC_4(i + 12)
#define SIEVELET_ACC_32(i) SIEVELET_ACC_16(i), SIEVELET_ACC_16(i + 16)
#define SIEVELET_ACC_64(i) SIEVELET_ACC_32(i), SIEVELET_ACC_32(i + 32)
#define SIEVELET_ACC_96(i) SIEVELET_ACC_64(i), SIEVELET_ACC_32(i + 64)
#define SIEVELET_ACC_128(i) SIEVELET_ACC_64(i), SIEVELET_ACC_64(i + 64)

#define SIEVELET_WGMMA(width, count, types, flags)                                  \
  if constexpr (Width == width)                                                     \
  asm volatile(                                                                     \
      "{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"                                 \
      " wgmma.mma_async.sync.aligned.m64n" #width types " {" SIEVELET_NAMES_##count \
      "}, %0, %1, adds" flags "; }"                                                 \
      : "+l"(a), "+l"(b), "+r"(accumulate), SIEVELET_ACC_##count(First))
#define SIEVELET_WGMMA_OF(dtype, types, flags) \
  if constexpr (X == DType::dtype) {           \
    SIEVELET_WGMMA(8, 4, types, flags);        \
    SIEVELET_WGMMA(64, 32, types, flags);      \
    SIEVELET_WGMMA(128, 64, types, flags);     \
    SIEVELET_WGMMA(192, 96, types, flags);     \
    SIEVELET_WGMMA(256, 128, types, flags);    \
  }

/// A 64 x `Width` product over 32 bytes of K, into `Width / 2` accumulators from `First` on. For
/// integers `a` is the activations, of type `X`, and `b` int8 weights. For floats `a` is the
/// weights and `b` activations whose tokens are contiguous.
template <DType X, int Width, int First = 0, int Count>
SIEVELET_DEVICE void wgmma(uint32_t (&acc)[Count], uint64_t a, uint64_t b, int accumulate) {
  static_assert(X == DType::int8 || X == DType::uint8 || X == DType::float16 ||
                X == DType::bfloat16);
  static_assert(Width == 8 || (Width % 64 == 0 && Width > 0 && Width <= 256));
  static_assert(First + Width / 2 <= Count);
  SIEVELET_WGMMA_OF(int8, "k32.s32.s8.s8", "")
  SIEVELET_WGMMA_OF(uint8, "k32.s32.u8.s8", "")
  SIEVELET_WGMMA_OF(float16, "k16.f32.f16.f16", ", 1, 1, 0, 1")
  SIEVELET_WGMMA_OF(bfloat16, "k16.f32.bf16.bf16", ", 1, 1, 0, 1")
}

#define SIEVELET_WGMMA_SPARSE(width, count, types, selector, flags)                            \
  if constexpr (Width == width && Selector == selector)                                        \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #width types " {" SIEVELET_NAMES_##count \
               "}, %0, %1, %2, " #selector ", 1" flags ";"                                     \
               : "+l"(a), "+l"(b), "+r"(positions), SIEVELET_ACC_##count(First))
#define SIEVELET_WGMMA_SPARSE_OF(dtype, types, flags) \
  if constexpr (X == DType::dtype) {                  \
    SIEVELET_WGMMA_SPARSE(64, 32, types, 0, flags);   \
    SIEVELET_WGMMA_SPARSE(64, 32, types, 1, flags);   \
    SIEVELET_WGMMA_SPARSE(128, 64, types, 0, flags);  \
    SIEVELET_WGMMA_SPARSE(128, 64, types, 1, flags);  \
  }

/// As `wgmma`, for 64 features of 2:4 weights `a` and `Width` tokens `b`, over 64 bytes of a token.
/// `positions` and `Selector` are as in `mma_sparse`.
template <DType X, int Width, int First, int Selector, int Count>
SIEVELET_DEVICE void wgmma_sparse(uint32_t (&acc)[Count], uint64_t a, uint64_t b,
                                  uint32_t positions) {
  static_assert((is_byte(X) && Selector == 0) || (is_half(X) && (Selector == 0 || Selector == 1)));
  static_assert((Width == 64 || Width == 128) && First + Width / 2 <= Count);
  SIEVELET_WGMMA_SPARSE_OF(int8, "k64.s32.s8.s8", "")
  SIEVELET_WGMMA_SPARSE_OF(uint8, "k64.s32.s8.u8", "")
  SIEVELET_WGMMA_SPARSE_OF(float16, "k32.f32.f16.f16", ", 1, 1, 0, 0")
  SIEVELET_WGMMA_SPARSE_OF(bfloat16, "k32.f32.bf16.bf16", ", 1, 1, 0, 0")
}

}  // namespace sievelet::cuda

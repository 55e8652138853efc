// The exact ways to multiply bytes, one of which suits each processor.
//
// A vector of weights holds a quad, 4 bytes of K, for each of its features. A method has its own
// form for a token's quad, of `words` words, and multiplies one or two vectors by a quad of each of
// some tokens, which are `pitch` words apart.
#include <cstring>

#include "weights/layout.hpp"

#if defined(SIEVELET_CPU_BYTE_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SIEVELET_CPU_BYTE_PRODUCTS_INL_H
#undef SIEVELET_CPU_BYTE_PRODUCTS_INL_H
#else
#define SIEVELET_CPU_BYTE_PRODUCTS_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::CappedTag<int32_t, panels::features>;
using WordVector = hn::Vec<Words>;
inline constexpr int word_lanes = hn::MaxLanes(Words());

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

/// Plain loops, where there are no vector instructions.
struct Portable {
  static constexpr int most_rows = 4;
  static constexpr int stretch = 1024;
  static constexpr int words = 1;
  static constexpr DType token_type = DType::int8;
  static constexpr bool adds_pair_products = false;

  static constexpr int vectors_for(int) { return 2; }

  static WordVector arrange(int32_t quad, int32_t* to) {
    *to = quad;
    return hn::Zero(Words());
  }

  template <int Rows>
  static void multiply(const int8_t* const (&weights)[2], const int32_t* tokens, int64_t pitch,
                       WordVector (&sums)[Rows][2]) {
    for (int i = 0; i < 2 * Rows; ++i) {
      const auto* token = reinterpret_cast<const int8_t*>(tokens + i / 2 * pitch);
      int32_t products[word_lanes] = {};
      for (int k = 0; k < 4 * word_lanes; ++k) products[k / 4] += token[k % 4] * weights[i % 2][k];
      sums[i / 2][i % 2] = hn::Add(sums[i / 2][i % 2], hn::LoadU(Words(), products));
    }
  }
};

using PreferredMethod = Portable;
using FallbackMethod = Portable;

#else

HWY_INLINE WordVector load_quads(const int8_t* from) {
  WordVector quads = hn::BitCast(Words(), hn::Load(hn::Repartition<int8_t, Words>(), from));
#if HWY_TARGET == HWY_AVX2
  asm("" : "+x"(quads.raw));  // or GCC loads it for each use
#endif
  return quads;
}

/// One instruction for a whole quad: VNNI on x86, `sdot` on ARM. Highway 1.0 has neither.
struct DotProducts {
  static constexpr int most_rows = HWY_TARGET == HWY_AVX2 ? 6 : 12;
  static constexpr int stretch = 1024;
  static constexpr int words = 1;
  static constexpr DType token_type = HWY_ARCH_X86 ? DType::uint8 : DType::int8;
  static constexpr bool adds_pair_products = false;

  static constexpr int vectors_for(int) { return 2; }

  static HWY_INLINE WordVector arrange(int32_t quad, int32_t* to) {
    *to = quad;
    return hn::Zero(Words());
  }

  template <int Rows>
  static HWY_INLINE void multiply(const int8_t* const (&weights)[2], const int32_t* tokens,
                                  int64_t pitch, WordVector (&sums)[Rows][2]) {
    const WordVector left = load_quads(weights[0]);
    const WordVector right = load_quads(weights[1]);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const WordVector token = hn::Set(Words(), tokens[row * pitch]);
      sums[row][0] = add_products(sums[row][0], token, left);
      sums[row][1] = add_products(sums[row][1], token, right);
    }
  }

 private:
  static HWY_INLINE WordVector add_products(WordVector sum, WordVector token, WordVector quads) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(token.raw), "x"(quads.raw));
#elif HWY_ARCH_X86
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(token.raw), "v"(quads.raw));
#else
#if !defined(__ARM_FEATURE_DOTPROD) && HWY_TARGET >= HWY_NEON  // later targets include it
    asm volatile(".arch armv8.2-a+crypto+dotprod");
#endif
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(token.raw), "w"(quads.raw));
#endif
    return sum;
  }
};

/// Winograd's inner product on 16-bit halves, where nothing saturates:
///
///     (x0 + w1) (x1 + w0) = x0 w0 + x1 w1 + x0 x1 + w0 w1
///
/// The last two terms belong to the token alone and the weight alone, and are taken off once. It
/// takes as many instructions as plain widening, but only one in four multiplies; Zen 2, with one
/// integer multiplier among three pipes, then does 22 products a cycle in place of 16.
struct Winograd {
  /// A broadcast costs AVX2 processors a vector pipe, so there tokens are stored as whole vectors.
  static constexpr int spread = HWY_TARGET == HWY_AVX2 ? word_lanes : 1;
  static constexpr int most_rows = 8;
  static constexpr int stretch = spread > 1 ? 128 : 512;
  static constexpr int words = 2 * spread;
  static constexpr DType token_type = DType::int8;
  static constexpr bool adds_pair_products = true;

  static constexpr int vectors_for(int rows) { return HWY_ARCH_X86 && rows > 4 ? 1 : 2; }

  /// Returns what `multiply` adds for this quad beyond its products.
  static HWY_INLINE WordVector arrange(int32_t quad, int32_t* to) {
    const auto [raised, odd] = widened(hn::Set(Words(), quad));
    const HalfVector raise = hn::Set(Halves(), 128);
    const HalfVector even = hn::Sub(raised, raise);
    store(even, to);
    store(hn::Sub(odd, raise), to + spread);
    return products_of(even, odd);
  }

  template <int Rows, int Vectors>
  static HWY_INLINE void multiply(const int8_t* const (&weights)[2], const int32_t* tokens,
                                  int64_t pitch, WordVector (&sums)[Rows][Vectors]) {
#pragma GCC unroll 2
    for (int side = 0; side < Vectors; ++side) {
      const auto [raised, odd] = widened(load_quads(weights[side]));
#pragma GCC unroll 8
      for (int64_t row = 0; row < Rows; ++row) {
        const int32_t* token = tokens + row * pitch;
        const WordVector products =
            products_of(hn::Add(odd, load(token)), hn::Add(raised, load(token + spread)));
#if HWY_ARCH_X86
        // Left to itself GCC reorders the rows, and runs out of registers.
        asm volatile("vpaddd %1, %0, %0" : "+v"(sums[row][side].raw) : "v"(products.raw));
#else
        sums[row][side] = hn::Add(sums[row][side], products);
#endif
      }
    }
  }

 private:
  using Halves = hn::Repartition<int16_t, Words>;
  using HalfVector = hn::Vec<Halves>;

  struct Widened {
    HalfVector raised;  ///< the even bytes plus 128, which takes no shift
    HalfVector odd;
  };

  static HWY_INLINE Widened widened(WordVector quads) {
    const HalfVector pairs = hn::BitCast(Halves(), quads);
    const HalfVector low = hn::And(pairs, hn::Set(Halves(), 0xFF));
    return {hn::Xor(low, hn::Set(Halves(), 0x80)), hn::ShiftRight<8>(pairs)};
  }

  static HWY_INLINE void store(HalfVector halves, int32_t* to) {
    if constexpr (spread > 1) return hn::Store(hn::BitCast(Words(), halves), Words(), to);
    *to = hn::GetLane(hn::BitCast(Words(), halves));
  }

  static HWY_INLINE HalfVector load(const int32_t* from) {
    return hn::BitCast(Halves(), spread > 1 ? hn::Load(Words(), from) : hn::Set(Words(), *from));
  }

  /// The two products within each word, added.
  static HWY_INLINE WordVector products_of(HalfVector a, HalfVector b) {
    WordVector other = hn::Zero(Words());
    const WordVector one = hn::ReorderWidenMulAccumulate(Words(), a, b, other, other);
    return hn::RearrangeToOddPlusEven(one, other);
  }
};

#if HWY_ARCH_X86 || HWY_ARCH_ARM_A64
using PreferredMethod = DotProducts;
#else
using PreferredMethod = Winograd;
#endif
using FallbackMethod = Winograd;

#endif

}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// What the two sparse kernels share: reading a strip, and summing in float32 vectors.
//
// Each sum is one chain of multiply-adds in the order of its strip's columns, however the product
// is cut up. Integer products are exact too: their sums move to int32 before they reach 2^24.
#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "plan/product.hpp"

#if defined(SIEVELET_CPU_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SIEVELET_CPU_STRIPS_INL_H
#undef SIEVELET_CPU_STRIPS_INL_H
#else
#define SIEVELET_CPU_STRIPS_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using FloatVector = hn::Vec<Floats>;
inline constexpr int lanes = hn::MaxLanes(Floats());
inline constexpr bool has_32_registers = lanes == 16 || HWY_ARCH_ARM_A64;

/// A sum of this many products of bytes, each at most 255 x 255, is exact in float32.
inline constexpr int most_exact_products = 256;

/// Where a patch's sums are kept between its visits to the registers.
struct PatchSums {
  float* data;
  int64_t pitch;
  bool begun;     ///< or else `data` holds nothing yet
  bool integers;  ///< `data` holds the bits of int32 sums
};

/// A patch's sums in the registers.
template <int Rows, int Vectors>
class Accumulators {
 public:
  explicit HWY_INLINE Accumulators(const PatchSums& kept) : kept_(kept) {
    if (kept.begun && !kept.integers) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i) sums_[i] = hn::Load(Floats(), place_of(i));
    } else {
#pragma GCC unroll 24
      for (FloatVector& sum : sums_) sum = hn::Zero(Floats());
    }
  }

  HWY_INLINE void add(int row, int vector, FloatVector a, FloatVector b) {
    FloatVector& sum = sums_[row * Vectors + vector];
    sum = hn::MulAdd(a, b, sum);
  }

  HWY_INLINE void store() const {
    const hn::RebindToSigned<Floats> integers;
    if (HWY_LIKELY(!kept_.integers)) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i) hn::Store(sums_[i], Floats(), place_of(i));
      return;
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      auto sum = hn::ConvertTo(integers, sums_[i]);
      if (kept_.begun) sum = hn::Add(sum, hn::BitCast(integers, hn::Load(Floats(), place_of(i))));
      hn::Store(hn::BitCast(Floats(), sum), Floats(), place_of(i));
    }
  }

 private:
  [[nodiscard]] HWY_INLINE float* place_of(int64_t i) const {
    return kept_.data + i / Vectors * kept_.pitch + i % Vectors * lanes;
  }

  FloatVector sums_[Rows * Vectors];
  const PatchSums kept_;
};

/// How many of a strip's `count` remaining columns come before `end`. It reads up to a vector too
/// far, which a weight's buffer allows.
template <class Index>
HWY_INLINE int count_before(const Index* columns, int64_t count, int64_t end,
                            const Layout& layout) {
  if (end >= layout.depth) return static_cast<int>(count);
  // Masks of 16-bit lanes take a `pext`, which is very slow on Zen 2.
  const hn::RebindToSigned<Floats> words;
  const auto last = hn::Set(words, static_cast<int32_t>(end - 1));
  for (int64_t first = 0; first < count; first += lanes) {
    hn::Vec<decltype(words)> next;
    if constexpr (sizeof(Index) == 4) {
      next = hn::LoadU(words, columns + first);
    } else {
      next = hn::PromoteTo(words, hn::LoadU(hn::Rebind<Index, Floats>(), columns + first));
    }
    const int64_t at = hn::FindFirstTrue(words, hn::Gt(next, last));
    if (at >= 0) return static_cast<int>(std::min(count, first + at));
  }
  return static_cast<int>(count);
}

HWY_NOINLINE inline void convert_row(const void* from, DType dtype, int64_t count, float* to) {
  int64_t done = 0;
  constexpr bool processor_converts = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
  if constexpr (processor_converts) {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    for (; dtype == DType::float16 && done + lanes <= count; done += lanes) {
      const auto* next = static_cast<const hwy::float16_t*>(from) + done;
      hn::Store(hn::PromoteTo(Floats(), hn::LoadU(halves, next)), Floats(), to + done);
    }
  }
  read_floats(from, dtype, done, 1, count - done, to + done);
}

/// Contiguous elements as float32. `to` is aligned.
HWY_INLINE void read_row(const void* from, DType dtype, int64_t count, float* to) {
  if (dtype != DType::float32) return convert_row(from, dtype, count, to);
  const auto* floats = static_cast<const float*>(from);
  int64_t done = 0;
#pragma GCC unroll 4
  for (; done + lanes <= count; done += lanes) {
    FloatVector values = hn::LoadU(Floats(), floats + done);
    hn::Store(values, Floats(), to + done);
  }
  for (; done < count; ++done) to[done] = floats[done];
}

HWY_NOINLINE inline void convert_vectors(const Product& product, int feature, int64_t first,
                                         int count, float* to) {
  const Layout& layout = product.layout;
  const int strip = layout.type.vector;
  convert_row(product.weights + layout.values + first * strip * size_of(layout.type.element),
              layout.type.element, int64_t{count} * strip, to);
  if (!layout.type.has_zero_points) return;
  const auto* zero_points =
      array_at<const int32_t>(product.weights, layout.quantization.zero_points) + feature;
  for (int kept = 0; kept < count; ++kept, to += strip) {
    for (int i = 0; i < strip; ++i) to[i] -= static_cast<float>(zero_points[i]);
  }
}

/// `count` kept vectors of the strip that starts at `feature`, from number `first` on, as float32
/// less their zero points. Those of another type are converted into `room`.
HWY_INLINE const float* read_vectors(const Product& product, int feature, int64_t first, int count,
                                     float* room) {
  const Layout& layout = product.layout;
  if (layout.type.element == DType::float32) {
    return array_at<const float>(product.weights, layout.values) + first * layout.type.vector;
  }
  convert_vectors(product, feature, first, count, room);
  return room;
}

}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

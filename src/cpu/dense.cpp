// The dense int8 product on the CPU.
//
// A vector of weights is 4 bytes of K for each of its features. With VNNI one instruction takes it
// whole. Elsewhere its even and its odd bytes are widened to 16 bits, where nothing saturates.
#include <algorithm>
#include <cstring>

#include "core/workspace.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Tokens and features of one task. Its sums, and its tokens over a stretch of K, stay in the L2.
constexpr int task_tokens = 96;
constexpr int task_features = 256;
constexpr int token_words = task_tokens * 256;

#if HWY_TARGET == HWY_SCALAR
constexpr int lanes = 1;
#else
using Sums = hn::CappedTag<int32_t, panels::features>;
constexpr int lanes = hn::MaxLanes(Sums());
#endif

/// Two vectors of features times this many tokens fill the registers.
constexpr int most_rows = lanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
#define SIEVELET_HAS_VNNI 1
#else
#define SIEVELET_HAS_VNNI 0
#endif

/// Words that hold 4 bytes of K of one token: as unsigned bytes, or as even and odd pairs.
constexpr int words_per_quad = SIEVELET_HAS_VNNI ? 1 : 2;

template <class Byte>
HWY_INLINE void arrange_quad(uint32_t quad, uint32_t* __restrict to) {
  constexpr bool is_signed = std::is_signed_v<Byte>;
  if constexpr (SIEVELET_HAS_VNNI) {
    *to = is_signed ? quad ^ 0x80808080 : quad;
  } else {
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t pair = quad >> 8 * odd & 0x00FF00FF;
      to[odd] = is_signed ? pair | (pair & 0x00800080) * 0x1FE : pair;
    }
  }
}

/// What follows the last byte meets weights of zero.
template <class Byte>
void arrange_token(const uint8_t* from, int64_t bytes, uint32_t* __restrict to) {
  uint32_t quad = 0;
  for (int64_t i = 0; i < bytes / 4; ++i) {
    std::memcpy(&quad, from + 4 * i, 4);
    arrange_quad<Byte>(quad, to + i * words_per_quad);
  }
  if (bytes % 4 == 0) return;
  std::memcpy(&quad, from + bytes / 4 * 4, bytes % 4);
  arrange_quad<Byte>(quad, to + bytes / 4 * words_per_quad);
}

struct Patch {
  const int8_t* weights[2];
  const uint32_t* tokens;
  int64_t token_pitch;
  int quads;
  int32_t* sums;
};

#if HWY_TARGET == HWY_SCALAR

template <int Rows>
void multiply_patch(const Patch& patch) {
  for (int64_t i = 0; i < int64_t{2} * Rows; ++i) {
    uint32_t sum = patch.sums[i / 2 * task_features + i % 2];
    for (int64_t k = 0; k < int64_t{4} * patch.quads; ++k) {
      const uint32_t pair = patch.tokens[i / 2 * patch.token_pitch + k / 4 * 2 + k % 2];
      sum +=
          static_cast<int16_t>(pair >> k % 4 / 2 * 16) * patch.weights[i % 2][k / 4 * 64 + k % 4];
    }
    patch.sums[i / 2 * task_features + i % 2] = static_cast<int32_t>(sum);
  }
}

#else

using Vector = hn::Vec<Sums>;

/// Adds the products within each 32-bit lane. Highway 1.0 has no portable name for this.
HWY_INLINE Vector add_products(Vector sum, Vector tokens, Vector weights) {
#if SIEVELET_HAS_VNNI
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(tokens.raw), "v"(weights.raw));
  return sum;
#else
  const hn::Repartition<int16_t, Sums> halves;
  Vector other = hn::Zero(Sums());
  const Vector one = hn::ReorderWidenMulAccumulate(Sums(), hn::BitCast(halves, tokens),
                                                   hn::BitCast(halves, weights), other, other);
  sum = hn::Add(sum, hn::RearrangeToOddPlusEven(one, other));
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128
  asm("" : "+v"(sum.raw));  // or GCC reorders the additions, and runs out of registers
#endif
  return sum;
#endif
}

HWY_INLINE Vector load_weights(const int8_t* from, [[maybe_unused]] int odd) {
  const auto bytes = hn::Load(hn::Repartition<int8_t, Sums>(), from);
#if SIEVELET_HAS_VNNI
  return hn::BitCast(Sums(), bytes);
#else
  const auto pairs = hn::BitCast(hn::Repartition<int16_t, Sums>(), bytes);
  return hn::BitCast(Sums(), hn::ShiftRight<8>(odd != 0 ? pairs : hn::ShiftLeft<8>(pairs)));
#endif
}

template <int Rows>
void multiply_patch(const Patch& patch) {
  Vector sums[Rows][2];
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{2} * Rows; ++i) {
    sums[i / 2][i % 2] = hn::Load(Sums(), patch.sums + i / 2 * task_features + i % 2 * lanes);
  }
  for (int64_t quad = 0; quad < patch.quads; ++quad) {
    const int64_t along = quad * panels::features * panels::depth;
    __builtin_prefetch(patch.weights[0] + along + 1024);
    __builtin_prefetch(patch.weights[1] + along + 1024);
#pragma GCC unroll 2
    for (int odd = 0; odd < words_per_quad; ++odd) {
      const Vector left = load_weights(patch.weights[0] + along, odd);
      const Vector right = load_weights(patch.weights[1] + along, odd);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const uint32_t word = patch.tokens[row * patch.token_pitch + quad * words_per_quad + odd];
        const Vector token = hn::Set(Sums(), static_cast<int32_t>(word));
        sums[row][0] = add_products(sums[row][0], token, left);
        sums[row][1] = add_products(sums[row][1], token, right);
      }
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{2} * Rows; ++i) {
    hn::Store(sums[i / 2][i % 2], Sums(), patch.sums + i / 2 * task_features + i % 2 * lanes);
  }
}

#endif

template <int Rows = most_rows>
void multiply_rows(int rows, const Patch& patch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<Rows - 1>(rows, patch);
  }
  multiply_patch<Rows>(patch);
}

/// With a fused gate, the second half of a task's features are the gate's rows for the first.
class Task {
 public:
  Task(const Product& product, const SumTile& tile) : product_(product), tile_(tile) {}

  void run(const Program& program) {
    const int passes = product_.fused_gate != 0 ? 2 : 1;
    for (int pass = 0; pass < passes; ++pass) start_sums(pass);
    const int stretch = token_words / round_up(tile_.rows, most_rows) / words_per_quad * 4;
    for (int64_t depth = 0; depth < product_.layout.depth; depth += stretch) {
      const auto bytes =
          static_cast<int>(std::min<int64_t>(stretch, product_.layout.depth - depth));
      arrange_tokens(depth, bytes);
      for (int pass = 0; pass < passes; ++pass) multiply_stretch(pass, depth, bytes);
    }
    tile_.sums = sums_;
    tile_.row_stride = task_features;
    tile_.gate_offset = task_features / 2;
    finish(program, tile_);
  }

 private:
  [[nodiscard]] int first_feature(int pass) const {
    return tile_.column + pass * product_.fused_gate;
  }
  [[nodiscard]] int32_t* sums_of(int pass, int64_t row) {
    return sums_ + row * task_features + int64_t{pass} * task_features / 2;
  }
  static int64_t pitch_of(int bytes) { return int64_t{ceil_div(bytes, 4)} * words_per_quad; }

  /// VNNI wants unsigned tokens, so signed ones gain 128, which is taken off in advance.
  void start_sums(int pass) {
    const Layout& layout = product_.layout;
    const auto* totals = array_at<const uint32_t>(product_.weights, layout.sums);
    const auto* zero_points = array_at<const uint32_t>(product_.weights, layout.zero_points);
    const uint32_t gain = SIEVELET_HAS_VNNI && product_.x.dtype == DType::int8 ? 128 : 0;
    const int columns = round_up(tile_.columns, 2 * lanes);
    for (int i = 0, feature = first_feature(pass); i < columns; ++i, ++feature) {
      sums_of(pass, 0)[i] =
          static_cast<int32_t>(0 - gain * (totals[feature] + zero_points[feature] * layout.depth));
    }
    for (int row = 1; row < tile_.rows; ++row) {
      std::copy_n(sums_of(pass, 0), columns, sums_of(pass, row));
    }
  }

  void arrange_tokens(int64_t depth, int bytes) {
    const Activations& x = product_.x;
    for (int64_t row = 0; row < tile_.rows; ++row) {
      (x.dtype == DType::int8
           ? arrange_token<int8_t>
           : arrange_token<uint8_t>)(x.data + (tile_.row + row) * x.row_bytes + depth, bytes,
                                     tokens_ + row * pitch_of(bytes));
    }
  }

  void multiply_stretch(int pass, int64_t depth, int bytes) {
    const auto* values = array_at<const int8_t>(product_.weights, product_.layout.values);
    const auto weights_of = [&](int column) {
      return values + panels::offset(first_feature(pass) + column, depth, product_.layout.depth);
    };
    // Rows are shared out evenly: a last patch of one or two would be bound by the weights.
    const int rows = ceil_div(tile_.rows, ceil_div(tile_.rows, most_rows));
    for (int column = 0; column < tile_.columns; column += 2 * lanes) {
      for (int row = 0; row < tile_.rows; row += rows) {
        multiply_rows(std::min(rows, tile_.rows - row),
                      {{weights_of(column), weights_of(column + lanes)},
                       tokens_ + row * pitch_of(bytes),
                       pitch_of(bytes),
                       ceil_div(bytes, 4),
                       sums_of(pass, row) + column});
      }
    }
  }

  alignas(64) int32_t sums_[task_tokens * task_features];
  alignas(64) uint32_t tokens_[token_words];
  const Product& product_;
  SumTile tile_;
};

void multiply_dense(const Product& product, const Program& program) {
  // Even a single token has to stream the weights.
  const double work = (program.rows + 2.0) * product.layout.features * product.layout.depth / 32;
  const int threads = threads_for(work);
  const int down = ceil_div(program.rows, task_tokens);
  const int rows = ceil_div(program.rows, down);
  int columns = product.fused_gate != 0 ? task_features / 2 : task_features;
  while (columns > 64 &&
         int64_t{down} * ceil_div(program.columns, columns) < int64_t{6} * threads && threads > 1) {
    columns /= 2;
  }
  const int64_t across = ceil_div(program.columns, columns);
  parallel_for(down * across, threads, [&](int64_t index) {
    SumTile tile{.row = static_cast<int32_t>(index % down * rows),
                 .column = static_cast<int32_t>(index / down * columns)};
    tile.rows = std::min(rows, program.rows - tile.row);
    tile.columns = std::min(columns, program.columns - tile.column);
    if (tile.rows > 0) Task(product, tile).run(program);
  });
}

#undef SIEVELET_HAS_VNNI

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_dense);

void dense(const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_dense)(product, program);
}

}  // namespace sievelet::cpu
#endif

// Tall strips times token-major x on the CPU: vectors run along a strip's features.
//
// A kept column is then one broadcast from each token's row, so neither x nor the result is
// transposed, and a single token reads nothing but the kept weights.
#include <algorithm>

#include "cpu/kernels.hpp"
#include "cpu/strip_reader.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse_by_token.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Integers = hn::RebindToSigned<Floats>;
constexpr int lanes = hn::MaxLanes(Floats());

constexpr int task_tokens = 48;
constexpr int task_features = 768;
constexpr int most_rows = lanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;

/// Of K. A patch's tokens stay in the L1 for all of a task's strips, and an integer sum of this
/// many products is exact in float32. The padding keeps rows out of each other's cache sets.
constexpr int stretch = 256;
constexpr int pitch = stretch + 16;

/// Some features of a strip, for a few tokens.
struct Patch {
  const float* weights;
  int strip;
  const int32_t* columns;
  int count;
  const float* tokens;
  float* sums;
  bool integers;
};

template <int Rows, int Vectors>
void multiply_patch(const Patch& patch) {
  hn::Vec<Floats> sums[Rows * Vectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i) {
    const float* before = patch.sums + i / Vectors * task_features + i % Vectors * lanes;
    sums[i] = patch.integers ? hn::Zero(Floats()) : hn::Load(Floats(), before);
  }
  const float* weights = patch.weights;
  for (int64_t kept = 0; kept < patch.count; ++kept, weights += patch.strip) {
    const float* column = patch.tokens + patch.columns[kept];
    hn::Vec<Floats> features[Vectors];
#pragma GCC unroll 2
    for (int64_t v = 0; v < Vectors; ++v) {
      features[v] = hn::LoadU(Floats(), weights + v * lanes);
      __builtin_prefetch(weights + v * lanes + 512);
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i) {
      sums[i] = hn::MulAdd(hn::Set(Floats(), column[i / Vectors * pitch]), features[i % Vectors],
                           sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i) {
    float* to = patch.sums + i / Vectors * task_features + i % Vectors * lanes;
    if (patch.integers) {
      const auto before = hn::BitCast(Integers(), hn::Load(Floats(), to));
      sums[i] = hn::BitCast(Floats(), hn::Add(before, hn::ConvertTo(Integers(), sums[i])));
    }
    hn::Store(sums[i], Floats(), to);
  }
}

template <int Rows = most_rows>
void multiply_rows(int rows, const Patch& patch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<Rows - 1>(rows, patch);
  }
  if (patch.strip == lanes) return multiply_patch<Rows, 1>(patch);
  Patch part = patch;
  for (int first = 0; first < patch.strip; first += 2 * lanes) {
    part.weights = patch.weights + first;
    part.sums = patch.sums + first;
    multiply_patch<Rows, 2>(part);
  }
}

class TokenTask {
 public:
  TokenTask(const Product& product, const SumTile& tile)
      : product_(product), strip_(product.layout.strip), tile_(tile) {}

  void run(const Program& program) {
    const Activations& x = product_.x;
    const int strips = ceil_div(tile_.columns, strip_);
    const int64_t* offsets =
        array_at<const int64_t>(product_.weights, product_.layout.offsets) + tile_.column / strip_;
    std::copy_n(offsets, strips, next_);
    for (int64_t row = 0; row < tile_.rows; ++row)
      std::fill_n(sums_ + row * task_features, strips * strip_, 0.0F);
    for (int depth = 0; depth < x.columns; depth += stretch) {
      for (int64_t row = 0; row < tile_.rows; ++row) {
        read_floats(x.data + (tile_.row + row) * x.row_bytes, x.dtype, depth, 1,
                    std::min(stretch, x.columns - depth), tokens_ + row * pitch);
      }
      for (int strip = 0; strip < strips; ++strip) multiply_strip(strip, offsets[strip + 1], depth);
    }
    tile_.sums = sums_;
    tile_.row_stride = task_features;
    finish(program, tile_);
  }

 private:
  template <class Index>
  int read_columns(int64_t first, int64_t end, int depth) {
    const Index* columns = array_at<const Index>(product_.weights, product_.layout.indices) + first;
    int count = 0;
    for (; count < end - first && columns[count] - depth < stretch; ++count)
      columns_[count] = columns[count] - depth;
    return count;
  }

  void multiply_strip(int strip, int64_t end, int depth) {
    const int64_t first = next_[strip];
    const int count = product_.layout.short_indices() ? read_columns<uint16_t>(first, end, depth)
                                                      : read_columns<int32_t>(first, end, depth);
    if (count == 0) return;
    next_[strip] += count;
    const float* weights =
        read_vectors(product_, tile_.column + strip * strip_, first, count, weights_);
    const int rows = ceil_div(tile_.rows, ceil_div(tile_.rows, most_rows));
    for (int64_t row = 0; row < tile_.rows; row += rows) {
      multiply_rows(
          static_cast<int>(std::min<int64_t>(rows, tile_.rows - row)),
          {weights, strip_, columns_, count, tokens_ + row * pitch,
           sums_ + row * task_features + int64_t{strip} * strip_, is_byte(product_.layout.dtype)});
    }
  }

  alignas(64) float sums_[task_tokens * task_features];
  alignas(64) float tokens_[task_tokens * pitch];
  alignas(64) float weights_[stretch * 128];
  int32_t columns_[stretch];
  int64_t next_[task_features / least_token_major_strip];  ///< each strip's first unused column
  const Product& product_;
  const int strip_;
  SumTile tile_;
};

void multiply_by_token(const Product& product, const Program& program) {
  const Layout& layout = product.layout;
  const int threads =
      threads_for((program.rows + 4.0) *
                  static_cast<double>(layout.steps * layout.strip + layout.features) / 16);
  const int64_t down = ceil_div(program.rows, task_tokens);
  const auto rows = static_cast<int>(ceil_div(program.rows, down));
  // As few tiles across as give every thread the same number of tasks, or many.
  int64_t across = ceil_div(program.columns, task_features);
  while (down * across % threads != 0 && down * across < int64_t{8} * threads) ++across;
  const auto columns = static_cast<int>(round_up(ceil_div(program.columns, across), layout.strip));
  parallel_for(down * ceil_div(program.columns, columns), threads, [&](int64_t index) {
    SumTile tile{.row = static_cast<int32_t>(index % down * rows),
                 .column = static_cast<int32_t>(index / down * columns)};
    tile.rows = std::min(rows, program.rows - tile.row);
    tile.columns = std::min(columns, program.columns - tile.column);
    if (tile.rows > 0) TokenTask(product, tile).run(program);
  });
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_by_token);

void sparse_by_token(const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_by_token)(product, program);
}

}  // namespace sievelet::cpu
#endif

// Column-vector and CSR products on the CPU, for every type: vectors run along the tokens.
//
// A task turns a stretch of x into float32, and each kept column is then a plain load from it.
// Integer products are exact in float32 too: their sums move to int32 before they reach 2^24.
#include <algorithm>

#include "cpu/kernels.hpp"
#include "cpu/strip_reader.hpp"
#include "cpu/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Integers = hn::RebindToSigned<Floats>;
constexpr int lanes = hn::MaxLanes(Floats());

constexpr int task_features = 512;
constexpr int stretch = 1024;  // of K
constexpr int batch = 128;     // kept columns: their tokens stay in the L1 for all of a strip
constexpr int most_vectors = 4;
constexpr int most_rows = lanes == 16 || HWY_ARCH_ARM_A64 ? 8 : 4;

/// Vectors of tokens that fit in the registers beside this many rows.
constexpr int vectors_for(int rows) { return rows >= most_rows ? 3 : most_vectors; }

/// Some rows of a strip, over a batch of its columns.
struct Patch {
  const float* weights;
  int strip;
  const int32_t* places;  ///< where each column's tokens are
  int count;
  const float* tokens;
  float* sums;
  bool integers;
};

template <int Rows, int Vectors>
void multiply_patch(const Patch& patch) {
  hn::Vec<Floats> sums[Rows * Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i] = hn::Zero(Floats());
  for (int64_t kept = 0; kept < patch.count; ++kept) {
    hn::Vec<Floats> tokens[Vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) {
      tokens[v] = hn::Load(Floats(), patch.tokens + patch.places[kept] + v * lanes);
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      const auto weight = hn::Set(Floats(), patch.weights[kept * patch.strip + i / Vectors]);
      sums[i] = hn::MulAdd(weight, tokens[i % Vectors], sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{Rows} * Vectors; ++i) {
    float* to = patch.sums + i * lanes;
    const auto before = hn::Load(Floats(), to);
    const auto exact = hn::Add(hn::BitCast(Integers(), before), hn::ConvertTo(Integers(), sums[i]));
    hn::Store(patch.integers ? hn::BitCast(Floats(), exact) : hn::Add(before, sums[i]), Floats(),
              to);
  }
}

using PatchKernel = void (*)(const Patch&);

template <int Rows = most_rows, int Vectors = vectors_for(Rows)>
PatchKernel kernel_for(int rows, int vectors) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return kernel_for<Rows / 2>(rows, vectors);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return kernel_for<Rows, Vectors - 1>(rows, vectors);
  }
  return multiply_patch<Rows, Vectors>;
}

struct Extent {
  int matrix;
  int feature;
  int features;
  int token;
  int tokens;
};

template <class Index>
class Task {
 public:
  Task(const Product& product, const Extent& extent)
      : product_(product),
        layout_(product.layout),
        extent_(extent),
        pitch_(round_up(extent.tokens, lanes)),
        rows_(std::min(layout_.strip, most_rows)),
        kernel_(kernel_for(rows_, pitch_ / lanes)) {}

  void run(const Program& program) {
    std::fill_n(sums_, round_up(extent_.features, layout_.strip) * pitch_, 0.0F);
    for (int depth = 0; depth < layout_.depth; depth += stretch) {
      read_tokens(depth);
      for (int row = 0; row < extent_.features; row += layout_.strip) multiply_strip(row, depth);
    }
    const auto [matrix, feature, features, token, tokens] = extent_;
    finish(program, product_.features_are_columns
                        ? SumTile{matrix * product_.x.columns + token, tokens, feature, features,
                                  sums_, 1, pitch_}
                        : SumTile{matrix * layout_.features + feature, features, token, tokens,
                                  sums_, pitch_, 1});
  }

 private:
  void read_tokens(int depth) {
    const Activations& x = product_.x;
    const int count = std::min(stretch, x.rows - depth);
    if (extent_.tokens < pitch_) std::fill_n(tokens_, count * pitch_, 0.0F);
    for (int64_t row = 0; row < count; ++row) {
      read_floats(x.data + extent_.matrix * x.matrix_bytes + (depth + row) * x.row_bytes, x.dtype,
                  extent_.token, 1, extent_.tokens, tokens_ + row * pitch_);
    }
  }

  void multiply_strip(int row, int depth) {
    const auto* offsets = array_at<const int64_t>(product_.weights, layout_.offsets) +
                          (extent_.feature + row) / layout_.strip;
    const auto* columns = array_at<const Index>(product_.weights, layout_.indices);
    const Index* begin = columns + offsets[0];
    const Index* end = columns + offsets[1];
    if (depth > 0) begin = std::lower_bound(begin, end, depth);
    if (depth + stretch < layout_.depth) end = std::lower_bound(begin, end, depth + stretch);
    for (; begin < end; begin += std::min<int64_t>(batch, end - begin)) {
      const auto count = static_cast<int>(std::min<int64_t>(batch, end - begin));
      int32_t places[batch];
      for (int i = 0; i < count; ++i) places[i] = (begin[i] - depth) * pitch_;
      const float* weights =
          read_vectors(product_, extent_.feature + row, begin - columns, count, weights_);
      for (int64_t within = 0; within < layout_.strip; within += rows_) {
        kernel_({weights + within, layout_.strip, places, count, tokens_,
                 sums_ + (row + within) * pitch_, is_byte(layout_.dtype)});
      }
    }
  }

  alignas(64) float sums_[task_features * most_vectors * lanes];
  alignas(64) float tokens_[stretch * most_vectors * lanes];
  alignas(64) float weights_[batch * 128];
  const Product& product_;
  const Layout& layout_;
  const Extent extent_;
  const int pitch_;
  const int rows_;
  const PatchKernel kernel_;
};

void multiply_sparse(const Product& product, const Program& program) {
  const Layout& layout = product.layout;
  const Activations& x = product.x;
  const int tokens = vectors_for(layout.strip) * lanes;
  const int64_t token_tiles = ceil_div(x.columns, tokens);
  const int threads =
      threads_for(static_cast<double>(layout.steps * layout.strip + layout.features) *
                  ceil_div(x.columns, lanes) * x.batch);
  int features = task_features;
  while (features > 128 && threads > 1 &&
         x.batch * token_tiles * ceil_div(layout.features, features) < int64_t{4} * threads) {
    features /= 2;
  }
  const int64_t feature_tiles = ceil_div(layout.features, features);
  parallel_for(x.batch * token_tiles * feature_tiles, threads, [&](int64_t index) {
    const auto token = static_cast<int>(index % token_tiles * tokens);
    const auto feature = static_cast<int>(index / token_tiles % feature_tiles * features);
    const Extent extent{static_cast<int>(index / token_tiles / feature_tiles), feature,
                        std::min(features, layout.features - feature), token,
                        std::min(tokens, x.columns - token)};
    if (layout.short_indices()) return Task<uint16_t>(product, extent).run(program);
    Task<int32_t>(product, extent).run(program);
  });
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_sparse);

void sparse(const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_sparse)(product, program);
}

}  // namespace sievelet::cpu
#endif

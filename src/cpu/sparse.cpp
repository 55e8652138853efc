// Column-vector and CSR products on the CPU, for every type: vectors run along the tokens.
//
// A task copies a stretch of its tokens as float32, so that they lie close in the cache, and each
// kept column is then a few plain loads.
#include <algorithm>

#include "cpu/kernels.hpp"
#include "cpu/lookahead.hpp"
#include "cpu/tiles.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

constexpr int most_rows = has_32_registers ? 8 : 4;
constexpr int most_tile_features = 1024;
constexpr int most_sums = 32 << 10;
constexpr int most_token_floats = 64 << 10;  // half of an L2
constexpr int near_token_floats = 6 << 10;   // three quarters of an L1
constexpr int most_weight_floats = 8 << 10;

/// Vectors of tokens that fit in the registers beside this many rows.
constexpr int vectors_for(int rows) {
  return rows >= most_rows ? 3 : rows > 1 || lanes == 16 ? 4 : 8;
}

/// The columns of K that are copied at once. A strip that fits the registers loads a token for
/// every product or two, so it gains from the L1 wherever that holds enough of its columns.
int stretch_for(const Layout& layout, int tokens) {
  constexpr int least_kept = 24;
  const int near = near_token_floats / tokens;
  const double density =
      1.0 * layout.strips().steps * layout.type.vector / layout.features / layout.depth;
  const bool stays_near = layout.type.vector <= 2 && near * density >= least_kept;
  const int most = stays_near ? near : most_token_floats / tokens;
  return ceil_div(layout.depth, ceil_div(layout.depth, most));
}

template <class Index, int Rows, int Vectors>
HWY_INLINE void multiply_patch(const float* weights, int64_t strip, const Index* columns, int count,
                               int64_t depth, const float* tokens, const PatchSums& kept) {
  Accumulators<Rows, Vectors> sums(kept);
  for (int i = 0; i < count; ++i, weights += strip) {
    const float* column = tokens + (columns[i] - depth) * (Vectors * lanes);
    asm("" : "+r"(column));  // one address for all the loads, which x86 then keeps fused
    FloatVector values[Vectors];
#pragma GCC unroll 8
    for (int64_t v = 0; v < Vectors; ++v) values[v] = hn::Load(Floats(), column + v * lanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const FloatVector weight = hn::Set(Floats(), weights[row]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums.add(row, v, weight, values[v]);
    }
  }
  sums.store();
}

class FeatureTask {
 public:
  FeatureTask(const Product& product, const Tile& tile, int stretch)
      : product_(product),
        layout_(product.layout),
        tile_(tile),
        stretch_(stretch),
        pitch_(round_up(tile.tokens.count, lanes)),
        offsets_(array_at<const int64_t>(product.weights, layout_.strips().offsets) +
                 tile.features.first / layout_.type.vector) {}

  void run(const Program& program) {
    const Multiply multiply = layout_.short_indices() ? choose<uint16_t>() : choose<int32_t>();
    // Enough features to fill an epilogue's rows either way round, and few enough for the L1.
    const int group = std::max(layout_.type.vector, 32);
    for (int64_t depth = 0; depth < layout_.depth; depth += stretch_) {
      read_tokens(depth);
      for (int first = 0; first < tile_.features.count; first += group) {
        const Span features{first, std::min(group, tile_.features.count - first)};
        float* sums = sums_ + (stretch_ < layout_.depth ? first * pitch_ : 0);
        const SumTile tile = sum_tile(features, sums);
        const bool is_last = depth + stretch_ >= layout_.depth;
        const bool looks_ahead = is_last && !product_.features_are_columns;
        (this->*multiply)(features, depth, sums,
                          looks_ahead ? Lookahead(program, tile.row, tile.column) : Lookahead());
        if (is_last) finish(program, tile);
      }
    }
  }

 private:
  using Multiply = void (FeatureTask::*)(Span, int64_t, float*, Lookahead);

  template <class Index, int Rows = most_rows>
  [[nodiscard]] Multiply choose() const {
    if constexpr (Rows > 1) {
      if (layout_.type.vector < Rows) return choose<Index, Rows / 2>();
    }
    return with_constant<vectors_for(Rows)>(static_cast<int>(pitch_ / lanes), [](auto vectors) {
      return &FeatureTask::multiply_strips<Index, Rows, vectors()>;
    });
  }

  [[nodiscard]] SumTile sum_tile(Span features, const float* sums) const {
    const int32_t feature = tile_.features.first + features.first;
    const auto [token, tokens] = tile_.tokens;
    if (product_.features_are_columns) {
      const int32_t row = tile_.matrix * product_.x.columns + token;
      return {row, tokens, feature, features.count, sums, 1, pitch_};
    }
    const int32_t row = tile_.matrix * layout_.features + feature;
    return {row, features.count, token, tokens, sums, pitch_, 1};
  }

  void read_tokens(int64_t depth) {
    const Activations x = product_.x;
    const auto [token, tokens] = tile_.tokens;
    const int64_t count = std::min<int64_t>(stretch_, x.rows - depth);
    const int64_t size = size_of(x.dtype);
    const uint8_t* from =
        x.data + tile_.matrix * x.matrix_bytes + depth * x.row_bytes + token * size;
    for (float* to = tokens_; to < tokens_ + count * pitch_; to += pitch_, from += x.row_bytes) {
      // The hardware does not follow such long strides.
      for (int at = 0; at < tokens * size + 63; at += 64)
        __builtin_prefetch(from + 12 * x.row_bytes + at);
      hn::Store(hn::Zero(Floats()), Floats(), to + pitch_ - lanes);
      read_row(from, x.dtype, tokens, to);
    }
  }

  template <class Index, int Rows, int Vectors>
  void multiply_strips(Span features, int64_t depth, float* sums, Lookahead lookahead) {
    constexpr int64_t pitch = int64_t{Vectors} * lanes;
    const int height = Rows < most_rows ? Rows : layout_.type.vector;
    // A batch's tokens stay in the L1 for all of a tall strip.
    const int batch = std::min(most_exact_products / 2, most_weight_floats / height);
    const bool integers = is_byte(layout_.type.element);
    const bool is_whole = stretch_ >= layout_.depth;
    const auto* columns = array_at<const Index>(product_.weights, layout_.strips().indices);
    const int end = features.first + features.count;
    for (int strip = features.first / height; strip * height < end;
         ++strip, sums += height * pitch) {
      lookahead.descend(height, pitch);
      int64_t next = depth == 0 ? offsets_[strip] : next_[strip];
      int left =
          count_before(columns + next, offsets_[strip + 1] - next, depth + stretch_, layout_);
      if (!is_whole) next_[strip] = next + left;
      for (bool begun = depth > 0; left > 0 || !begun; begun = true) {
        const int count = std::min(batch, left);
        const float* weights =
            read_vectors(product_, tile_.features.first + strip * height, next, count, weights_);
        for (int64_t row = 0; row < height; row += Rows) {
          multiply_patch<Index, Rows, Vectors>(weights + row, height, columns + next, count, depth,
                                               tokens_,
                                               {sums + row * pitch, pitch, begun, integers});
        }
        next += count;
        left -= count;
      }
    }
  }

  alignas(64) float sums_[most_sums];
  alignas(64) float tokens_[most_token_floats];
  alignas(64) float weights_[most_weight_floats];
  int64_t next_[most_tile_features];  ///< each strip's first unused column
  const Product& product_;
  const Layout& layout_;
  const Tile tile_;
  const int stretch_;
  const int64_t pitch_;
  const int64_t* offsets_;
};

static_assert(sizeof(FeatureTask) <= most_task_bytes);

void multiply_sparse(const Product& product, const Program& program) {
  const Layout& layout = product.layout;
  const Activations& x = product.x;
  const int width = vectors_for(layout.type.vector) * lanes;
  const Axis tokens{x.columns, width, width};
  const int pitch = round_up(std::min(width, x.columns), lanes);
  const int stretch = stretch_for(layout, pitch);
  // Over a single stretch no sums wait, so there a tile may have any number of features.
  const int held =
      std::min(most_tile_features, most_sums / pitch) / feature_padding * feature_padding;
  const int threads = threads_for(
      static_cast<double>(layout.strips().steps * layout.type.vector + layout.features) *
      ceil_div(x.columns, lanes) * x.batch);
  // Cores that write neighbouring pieces of the result's rows take lines from each other. So they
  // get whole rows, as long as that leaves each enough products to pay for its own copy of x.
  constexpr int least_uses = 16;
  const int64_t uses = layout.strips().steps * layout.type.vector / layout.depth;
  const bool by_rows =
      !product.features_are_columns && x.batch < threads && 2 * layout.features > layout.depth;
  const int64_t shares = by_rows ? std::clamp<int64_t>(uses / least_uses, 1, threads) : 1;
  const int step = std::max(layout.type.vector, 16);
  const int64_t share = round_up(ceil_div(layout.features, shares), step);
  const Axis features{layout.features, step,
                      stretch < layout.depth ? std::min<int64_t>(held, share) : share};
  for_each_tile(x.batch, tokens, features, threads,
                [&](const Tile& tile) { FeatureTask(product, tile, stretch).run(program); });
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_sparse);

void sparse(const Context&, const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_sparse)(product, program);
}

}  // namespace sievelet::cpu
#endif

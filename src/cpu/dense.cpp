// The dense int8 product on the CPU.
//
// A patch of tokens, over a stretch of K, stays in the L1 while a tile's weights for that stretch
// stream past from the L2, where the tile's sums are too.
#include <algorithm>
#include <cstring>

#include "core/workspace.hpp"
#include "cpu/kernels.hpp"
#include "cpu/lookahead.hpp"
#include "cpu/tiles.hpp"
#include "cpu/windows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dense.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/byte_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

constexpr int feature_step = 2 * panels::features;
constexpr int most_features = 768;
constexpr int most_sums = 50 << 10;
constexpr int padding = 16;  // keeps the rows of sums out of each other's cache sets
constexpr int quad_bytes = panels::features * panels::depth;

/// With a fused gate, a token's sums for the gate follow those for the weight. With a `conv`,
/// the tokens are its windows.
template <class Method>
class DenseTask {
 public:
  DenseTask(const Product& product, const Convolution* conv, const Tile& tile)
      : product_(product),
        conv_(conv),
        layout_(product.layout),
        tile_(tile),
        passes_(product.fused_gate != 0 ? 2 : 1),
        width_(round_up(tile.features.count, feature_step)),
        pitch_(passes_ * width_ + padding) {}

  void run(const Program& program) {
    const int stretch = stretch_for(tile_.tokens.count);
    for (int row = 0; row < tile_.tokens.count && conv_ == nullptr; ++row) {
      prefetch(token_at(row), stretch);
    }
    for (int pass = 0; pass < passes_; ++pass) find_excesses(pass);
    std::fill_n(token_excesses_, tile_.tokens.count, 0);
    const Patches patches(tile_.tokens.count, Method::most_rows);
    for (int64_t depth = 0; depth < layout_.depth; depth += stretch) {
      const auto bytes = static_cast<int>(std::min<int64_t>(stretch, layout_.depth - depth));
      for (int patch = 0; patch < patches.count(); ++patch) {
        const Span rows = patches[patch];
        arrange_patch(rows, depth, bytes);
        const auto multiply = with_constant<Method::most_rows>(
            rows.count, [](auto size) { return &DenseTask::multiply_patch<size()>; });
        const bool is_last = depth + bytes == layout_.depth;
        (this->*multiply)(
            depth, ceil_div(bytes, 4), sums_ + rows.first * pitch_,
            is_last ? Lookahead(program, tile_.tokens.first + rows.first, tile_.features.first)
                    : Lookahead());
        if (is_last) finish_patch(program, rows);
      }
    }
  }

 private:
  /// The columns of K that are arranged at once. One or two tokens, which are a single patch, wait
  /// for memory, and that is quicker in long pieces.
  static constexpr int stretch_for(int tokens) {
    return tokens <= 2 && Method::words > 2 ? Method::stretch * 4 : Method::stretch;
  }

  static constexpr int64_t token_pitch(int rows) { return stretch_for(rows) / 4 * Method::words; }

  [[nodiscard]] const uint8_t* token_at(int64_t row) const {
    return product_.x.data + (tile_.tokens.first + row) * product_.x.row_bytes;
  }

  [[nodiscard]] int first_feature(int pass) const {
    return tile_.features.first + pass * product_.fused_gate;
  }

  /// Tokens of the wrong signedness move by 128, which adds as many times a feature's total.
  void find_excesses(int pass) {
    const auto of_features = [&](size_t offset) {
      return array_at<const uint32_t>(product_.weights, offset) + first_feature(pass);
    };
    const uint32_t* totals = of_features(layout_.quantization.sums);
    const uint32_t* zero_points = of_features(layout_.quantization.zero_points);
    const uint32_t move = lowest_of(Method::token_type) - lowest_of(product_.x.dtype);
    const uint32_t depth = layout_.depth;
    uint32_t* excesses = feature_excesses_ + pass * width_;
    for (int i = 0, width = width_; i < width; ++i)
      excesses[i] = move * (totals[i] + zero_points[i] * depth);
    for (int first = 0; first < width_ && Method::adds_pair_products; first += panels::features) {
      const auto* pairs =
          array_at<const uint32_t>(product_.weights + layout_.values,
                                   panels::pair_products(first_feature(pass) + first, depth));
      for (int i = 0; i < panels::features; ++i) excesses[first + i] += pairs[i];
    }
  }

  /// Tokens are often in another core's cache, having just been quantized there.
  static HWY_INLINE void prefetch(const uint8_t* token, int bytes) {
    for (int at = 0; at <= bytes; at += 64) __builtin_prefetch(token + at, 0, 2);
  }

  /// What follows the last byte meets weights of zero.
  void arrange_patch(Span rows, int64_t depth, int bytes) {
    const uint32_t flip = product_.x.dtype == Method::token_type ? 0 : 0x80808080;
    for (int64_t row = 0; row < rows.count; ++row) {
      const uint8_t* __restrict from =
          conv_ == nullptr
              ? token_at(rows.first + row) + depth
              : read_window(*conv_, static_cast<int32_t>(tile_.tokens.first + rows.first + row),
                            depth, bytes, window_);
      int32_t* __restrict to = tokens_ + row * token_pitch(rows.count);
      if (conv_ == nullptr && depth + bytes < layout_.depth) prefetch(from + bytes, bytes);
      WordVector excess = hn::Zero(Words());
      const auto arrange = [&](int64_t quad, int size) HWY_ATTR {
        uint32_t word = 0;
        std::memcpy(&word, from + 4 * quad, size);
        excess = hn::Add(
            excess, Method::arrange(static_cast<int32_t>(word ^ flip), to + quad * Method::words));
      };
      for (int quad = 0; quad < bytes / 4; ++quad) arrange(quad, 4);
      if (bytes % 4 != 0) arrange(bytes / 4, bytes % 4);
      token_excesses_[rows.first + row] += hn::GetLane(excess);
    }
  }

  template <int Rows>
  void multiply_patch(int64_t depth, int quads, int32_t* sums, Lookahead lookahead) const {
    constexpr int step = Method::vectors_for(Rows) * word_lanes;
    const auto* values =
        array_at<const int8_t>(product_.weights, layout_.values) + depth * panels::features;
    const int64_t panel_bytes = panels::offset(panels::features, 0, layout_.depth);
    const auto weights_of = [&](uint32_t feature) {
      return values + feature / panels::features * panel_bytes +
             feature % panels::features * panels::depth;
    };
    for (int pass = 0; pass < passes_; ++pass) {
      const int first = first_feature(pass);
      for (int feature = first; feature < first + width_; feature += step, sums += step) {
        if (pass == 0) lookahead.advance<Rows>(step);
        multiply_vectors<Rows>({weights_of(feature), weights_of(feature + word_lanes)}, panel_bytes,
                               quads, depth > 0, sums);
      }
    }
  }

  template <int Rows, int Vectors = Method::vectors_for(Rows)>
  HWY_INLINE void multiply_vectors(const int8_t* const (&weights)[2], int64_t panel_bytes,
                                   int quads, bool begun, int32_t* kept) const {
    const auto place_of = [kept, pitch = pitch_](int64_t i) {
      return kept + i / Vectors * pitch + i % Vectors * word_lanes;
    };
    WordVector sums[Rows][Vectors];
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i / Vectors][i % Vectors] = begun ? hn::Load(Words(), place_of(i)) : hn::Zero(Words());
      __builtin_prefetch(place_of(i) + Vectors * word_lanes);
    }
    constexpr int panels_at_once = ceil_div(Vectors * word_lanes, panels::features);
    const int32_t* tokens = tokens_;
    if (quads <= 0) __builtin_unreachable();  // or GCC keeps two copies of each sum
    for (int64_t along = 0; along < int64_t{quads} * quad_bytes; along += quad_bytes) {
      for (int i = 0; i < panels_at_once; ++i) {
        __builtin_prefetch(weights[i] + panels_at_once * panel_bytes + along, 0, 2);
      }
      Method::multiply({weights[0] + along, weights[1] + along}, tokens, token_pitch(Rows), sums);
      tokens += Method::words;
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      hn::Store(sums[i / Vectors][i % Vectors], Words(), place_of(i));
    }
  }

  void finish_patch(const Program& program, Span rows) {
    const int64_t pitch = pitch_;
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      int32_t* sums = sums_ + row * pitch;
      const uint32_t excess = token_excesses_[row];
      for (int i = 0; i < pitch - padding; ++i)
        sums[i] = static_cast<int32_t>(sums[i] - excess - feature_excesses_[i]);
    }
    finish(program, {tile_.tokens.first + rows.first, rows.count, tile_.features.first,
                     tile_.features.count, sums_ + rows.first * pitch, pitch, 1, width_});
  }

  alignas(64) int32_t sums_[most_sums];
  alignas(64) int32_t tokens_[Method::stretch / 4 * Method::most_rows * Method::words];
  // What the method adds to the sums beyond the products.
  alignas(64) uint32_t feature_excesses_[most_features];
  uint32_t token_excesses_[most_sums / feature_step];
  uint8_t window_[4 * Method::stretch];
  const Product& product_;
  const Convolution* conv_;
  const Layout& layout_;
  const Tile tile_;
  const int passes_;
  const int width_;
  const int64_t pitch_;
};

template <class Method>
void multiply_by(const Product& product, const Convolution* conv, const Program& program) {
  static_assert(sizeof(DenseTask<Method>) <= most_task_bytes);
  const int passes = product.fused_gate != 0 ? 2 : 1;
  // A tile's weights for one stretch take at most this much of the L2.
  constexpr int weight_bytes = 256 << 10;
  const Axis features{program.columns, feature_step,
                      std::min(most_features, weight_bytes / Method::stretch) / passes};
  const int64_t patches = most_sums / (passes * features.widest() + padding) / Method::most_rows;
  const Axis tokens{program.rows, Method::most_rows, patches * Method::most_rows};
  // Even a single token has to stream the weights.
  const double work = (program.rows + 2.0) * product.layout.features * product.layout.depth / 32;
  for_each_tile(1, tokens, features, threads_for(work),
                [&](const Tile& tile) { DenseTask<Method>(product, conv, tile).run(program); });
}

void multiply_dense(const Product& product, const Convolution* conv, const Program& program) {
  if (has_dot_products(HWY_TARGET)) return multiply_by<PreferredMethod>(product, conv, program);
  multiply_by<FallbackMethod>(product, conv, program);
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_dense);

void dense(const Context&, const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_dense)(product, nullptr, program);
}

void convolve(const Context&, const Product& product, const Convolution& conv,
              const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_dense)(product, &conv, program);
}

}  // namespace sievelet::cpu
#endif

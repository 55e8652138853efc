// Tall strips times token-major x on the CPU: vectors run along a strip's features.
//
// A kept column is then one broadcast from each token's row, so neither x nor the result is
// transposed, and a single token reads nothing but the kept weights. A patch of tokens, over a
// stretch of K, stays in the L1 while a group of strips streams past from the L2.
#include <algorithm>
#include <span>

#include "cpu/kernels.hpp"
#include "cpu/lookahead.hpp"
#include "cpu/tiles.hpp"
#include "plan/planning.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse_by_token.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sievelet::cpu::HWY_NAMESPACE {
namespace {

constexpr int most_rows = has_32_registers ? 12 : 6;
constexpr int most_features = 1024;
constexpr int most_strips = most_features / least_token_major_strip;
constexpr int most_sums = 48 << 10;
constexpr int most_weight_floats = 48 << 10;  // an L2 holds these beside the sums

/// Of K. The padding keeps a patch's rows out of each other's cache sets.
constexpr int most_stretch = 4608 / most_rows;
constexpr int pitch = most_stretch + 16;

/// A strip's kept columns within one stretch.
struct Segment {
  int64_t first;
  int count;
  const float* weights;
  const uint16_t* columns;  ///< counted from the stretch's start
};

template <int Rows, int Vectors>
HWY_INLINE void multiply_patch(const float* weights, int64_t strip, const Segment& segment,
                               const float* tokens, const PatchSums& kept) {
  Accumulators<Rows, Vectors> sums(kept);
  const uint16_t* end = segment.columns + segment.count;
  for (const uint16_t* next = segment.columns; next < end; ++next, weights += strip) {
    const float* column = tokens + *next;
    FloatVector features[Vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) {
      features[v] = hn::LoadU(Floats(), weights + v * lanes);
      if (v * lanes % 16 == 0) __builtin_prefetch(weights + v * lanes + 512);
    }
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const FloatVector token = hn::Set(Floats(), column[int64_t{row} * pitch]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums.add(row, v, token, features[v]);
    }
  }
  sums.store();
}

template <int Rows, int Vectors>
void multiply_segments(std::span<const Segment> segments, int64_t strip, const float* tokens,
                       PatchSums sums, Lookahead lookahead) {
  for (const Segment& segment : segments) {
    for (int first = 0; first < strip; first += Vectors * lanes, sums.data += Vectors * lanes) {
      lookahead.advance<Rows>(Vectors * lanes);
      multiply_patch<Rows, Vectors>(segment.weights + first, strip, segment, tokens, sums);
    }
  }
}

/// A few tokens take more of a strip at once, for enough chains to hide the adder's latency.
auto kernel_for(int rows, int strip) {
  return with_constant<most_rows>(rows, [strip](auto size) {
    if constexpr (lanes == least_token_major_strip) {
      if (strip == lanes) return multiply_segments<size(), 1>;
    }
    if constexpr (size() <= most_rows / 3) {
      if (strip >= 4 * lanes) return multiply_segments<size(), 4>;
    }
    return multiply_segments<size(), 2>;
  });
}

class TokenTask {
 public:
  TokenTask(const Product& product, const Tile& tile, int stretch)
      : product_(product),
        layout_(product.layout),
        tile_(tile),
        patches_(tile.tokens.count, most_rows),
        stretch_(stretch),
        strips_(ceil_div(tile.features.count, layout_.type.vector)),
        offsets_(array_at<const int64_t>(product.weights, layout_.strips().offsets) +
                 tile.features.first / layout_.type.vector) {}

  void run(const Program& program) {
    for (int strip = 0; strip < strips_; ++strip) segments_[strip] = {.first = offsets_[strip]};
    for (int64_t depth = 0; depth < layout_.depth; depth += stretch_) {
      if (layout_.short_indices()) {
        multiply_stretch<uint16_t>(program, depth);
      } else {
        multiply_stretch<int32_t>(program, depth);
      }
    }
  }

 private:
  template <class Index>
  void multiply_stretch(const Program& program, int64_t depth) {
    const auto* columns = array_at<const Index>(product_.weights, layout_.strips().indices);
    int total = 0;
    for (int strip = 0; strip < strips_; ++strip) {
      Segment& segment = segments_[strip];
      segment.first += segment.count;
      segment.count = count_before(columns + segment.first, offsets_[strip + 1] - segment.first,
                                   depth + stretch_, layout_);
      total += segment.count;
    }
    // Converted weights that serve a single patch had better not leave the L1.
    const bool is_fleeting = patches_.count() == 1 && layout_.type.element != DType::float32;
    const int room = most_weight_floats / layout_.type.vector;
    const int share = is_fleeting ? room / 16 : ceil_div(total, ceil_div(total + 1, room));
    for (int first = 0, end = 0; first < strips_; first = end) {
      for (int used = 0; end < strips_ && used <= share && used + segments_[end].count <= room;
           ++end) {
        read_segment(end, columns, depth, used);
        used += segments_[end].count;
      }
      multiply_group(program, {first, end - first}, depth);
    }
  }

  /// `used` kept columns of the group come before this strip's.
  template <class Index>
  void read_segment(int strip, const Index* columns, int64_t depth, int64_t used) {
    Segment& segment = segments_[strip];
    const Index* from = columns + segment.first;
    uint16_t* to = columns_ + used;
#pragma omp simd
    for (int i = 0; i < segment.count; ++i) to[i] = static_cast<uint16_t>(from[i] - depth);
    segment.columns = to;
    segment.weights =
        read_vectors(product_, tile_.features.first + strip * layout_.type.vector, segment.first,
                     segment.count, weights_ + used * layout_.type.vector);
  }

  void read_tokens(Span tokens, int64_t depth) {
    const Activations& x = product_.x;
    const auto count = static_cast<int>(std::min<int64_t>(stretch_, x.columns - depth));
    for (int64_t row = 0; row < tokens.count; ++row) {
      read_row(x.data + (tokens.first + row) * x.row_bytes + depth * size_of(x.dtype), x.dtype,
               count, tokens_ + row * pitch);
    }
  }

  void multiply_group(const Program& program, Span strips, int64_t depth) {
    const int height = layout_.type.vector;
    const int64_t width = int64_t{strips_} * height;
    const int feature = strips.first * height;
    const int features = std::min(strips.count * height, tile_.features.count - feature);
    const int column = tile_.features.first + feature;
    const bool is_last = depth + stretch_ >= layout_.depth;
    for (int patch = 0; patch < patches_.count(); ++patch) {
      const auto [first, rows] = patches_[patch];
      const int32_t token = tile_.tokens.first + first;
      if (patches_.count() > 1 || strips.first == 0) read_tokens({token, rows}, depth);
      float* sums = sums_ + (stretch_ < layout_.depth ? first * width : 0) + feature;
      kernel_for(rows, height)({segments_ + strips.first, size_t(strips.count)}, height, tokens_,
                               {sums, width, depth > 0, is_byte(layout_.type.element)},
                               is_last ? Lookahead(program, token, column) : Lookahead());
      if (is_last) finish(program, {token, rows, column, features, sums, width});
    }
  }

  alignas(64) float sums_[most_sums];
  alignas(64) float weights_[most_weight_floats];
  alignas(64) float tokens_[most_rows * pitch];
  uint16_t columns_[most_weight_floats / least_token_major_strip];
  Segment segments_[most_strips];
  const Product& product_;
  const Layout& layout_;
  const Tile tile_;
  const Patches patches_;
  const int stretch_;
  const int strips_;
  const int64_t* offsets_;
};

static_assert(sizeof(TokenTask) <= most_task_bytes);

void multiply_by_token(const Product& product, const Program& program) {
  const Layout& layout = product.layout;
  const int most = std::min(is_byte(layout.type.element) ? most_exact_products : most_stretch,
                            most_weight_floats / layout.type.vector);
  const int stretch =
      std::min(most, round_up(ceil_div(layout.depth, ceil_div(layout.depth, most)), 16));
  const Axis features{program.columns, layout.type.vector, most_features};
  // Over a single stretch no sums wait, so there a tile may have more tokens.
  const int64_t patches = stretch < layout.depth ? most_sums / features.widest() / most_rows : 32;
  const Axis tokens{program.rows, most_rows, patches * most_rows};
  const double work =
      (program.rows + 4.0) *
      static_cast<double>(layout.strips().steps * layout.type.vector + layout.features) / 16;
  for_each_tile(1, tokens, features, threads_for(work),
                [&](const Tile& tile) { TokenTask(product, tile, stretch).run(program); });
}

}  // namespace
}  // namespace sievelet::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sievelet::cpu {

HWY_EXPORT(multiply_by_token);

void sparse_by_token(const Context&, const Product& product, const Program& program) {
  HWY_DYNAMIC_DISPATCH(multiply_by_token)(product, program);
}

}  // namespace sievelet::cpu
#endif

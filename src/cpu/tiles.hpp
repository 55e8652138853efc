// Cutting a product into tiles for the threads, and a tile into patches for the registers.
#pragma once

#include <type_traits>

#include "cpu/threads.hpp"

namespace sievelet::cpu {

/// A range of tokens or of features.
struct Span {
  int32_t first;
  int32_t count;
};

/// Part number `part` of `total` things, which are shared out evenly in whole steps.
inline Span share_of(int64_t total, int64_t step, int64_t part, int64_t parts) {
  const int64_t steps = ceil_div(total, step);
  const int64_t first = steps * part / parts * step;
  const int64_t end = std::min(total, steps * (part + 1) / parts * step);
  return {static_cast<int32_t>(first), static_cast<int32_t>(end - first)};
}

/// One axis of a product. A tile has at most `most` of it, a multiple of `step`.
struct Axis {
  int64_t total;
  int64_t step;
  int64_t most;

  [[nodiscard]] int64_t steps() const { return ceil_div(total, step); }
  [[nodiscard]] int64_t least_parts() const { return ceil_div(total, most); }
  /// The size of a tile when there are as few as possible.
  [[nodiscard]] int64_t widest() const { return ceil_div(steps(), least_parts()) * step; }
};

struct Tile {
  int32_t matrix;
  Span tokens;
  Span features;
};

/// Calls `task` with each tile. There are as few as give every thread the same number, or many.
template <class Task>
void for_each_tile(int64_t matrices, Axis tokens, Axis features, int threads, const Task& task) {
  int64_t down = tokens.least_parts();
  int64_t across = features.least_parts();
  const auto tiles = [&] { return matrices * down * across; };
  while (tiles() % threads != 0 && tiles() < int64_t{16} * threads) {
    // A cut between tokens has the weights read once more, and one between features the tokens.
    const bool is_tall = 8 * tokens.total * across >= features.total * down || down >= threads;
    const bool has_features = across < features.steps();
    if (down < tokens.steps() && (is_tall || !has_features)) {
      ++down;
    } else if (has_features) {
      ++across;
    } else {
      break;
    }
  }
  parallel_for(tiles(), threads, [&](int64_t index) {
    task(Tile{static_cast<int32_t>(index / down / across),
              share_of(tokens.total, tokens.step, index % down, down),
              share_of(features.total, features.step, index / down % across, across)});
  });
}

/// A tile's tokens as patches of at most `most`. They are shared out evenly, since a last patch of
/// one or two would be bound by the weights.
class Patches {
 public:
  Patches(int tokens, int most) : tokens_(tokens), count_(ceil_div(tokens, most)) {}

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] Span operator[](int patch) const { return share_of(tokens_, 1, patch, count_); }

 private:
  int tokens_;
  int count_;
};

/// `choose` of a number from 1 to `Most` as a constant, which is how kernels are picked by size.
template <int Most, class Choose>
auto with_constant(int number, const Choose& choose) {
  if constexpr (Most > 1) {
    if (number < Most) return with_constant<Most - 1>(number, choose);
  }
  return choose(std::integral_constant<int, Most>());
}

}  // namespace sievelet::cpu

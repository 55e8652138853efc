// Shapes as they are known before a call, and the rules that a call's shapes share with them.
#pragma once

#include "graph/node.hpp"

namespace sievelet::graph {

inline bool is_fixed(const Dimension& dimension) { return dimension.extent >= 0; }
inline bool is_unknown(const Dimension& dimension) {
  return !is_fixed(dimension) && dimension.symbol.empty();
}

Dimensions dimensions_of(const Shape& shape);
/// With `extent` for each axis that is not fixed.
Shape assuming(const Dimensions& shape, std::int64_t extent);
/// All but the last `count` axes.
Dimensions without_last(const Dimensions& shape, int count);
Dimensions followed_by(Dimensions shape, const Dimensions& more);

/// numpy's rule; empty where the shapes cannot go together in any call.
std::optional<Dimensions> broadcast(const Dimensions& a, const Dimensions& b);

/// `target` with its -1 settled, where that is the same in every call; empty where no call can
/// reshape `source` to it.
std::optional<Dimensions> reshaped(const Dimensions& source, Dimensions target);

/// Such as `[batch, ?, 768]`.
std::string describe(const Dimensions& shape);

}  // namespace sievelet::graph

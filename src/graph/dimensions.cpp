#include "graph/dimensions.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "formats/quoting.hpp"

namespace sievelet::graph {

Dimensions dimensions_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

Shape assuming(const Dimensions& shape, std::int64_t extent) {
  Shape extents;
  for (const Dimension& axis : shape) extents.push_back(is_fixed(axis) ? axis.extent : extent);
  return extents;
}

Dimensions without_last(const Dimensions& shape, int count) {
  return {shape.begin(), shape.end() - count};
}

Dimensions followed_by(Dimensions shape, const Dimensions& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

std::optional<Dimensions> broadcast(const Dimensions& a, const Dimensions& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Dimensions result = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    Dimension& ours = result[a.size() - b.size() + axis];
    const Dimension& theirs = b[axis];
    if (ours == theirs || theirs.extent == 1) continue;
    if (ours.extent > 1 || ours.extent == 0) {
      if (is_fixed(theirs)) return std::nullopt;
    } else {
      ours = ours.extent == 1 || is_fixed(theirs) ? theirs : Dimension();
    }
  }
  return result;
}

std::optional<Dimensions> reshaped(const Dimensions& source, Dimensions target) {
  // Symbols on both sides cancel.
  Dimensions open;
  std::ranges::remove_copy_if(source, std::back_inserter(open), is_fixed);
  for (const Dimension& axis : target) {
    if (axis.symbol.empty()) continue;
    const auto same = std::ranges::find(open, axis);
    if (same == open.end()) return target;
    open.erase(same);
  }
  const std::int64_t have = assuming(source, 1).elements();
  const std::int64_t named = assuming(target, 1).elements();
  const auto rest = std::ranges::find_if(target, is_unknown);
  if (!open.empty()) {
    if (rest != target.end() && open.size() == 1 && have == named) *rest = open[0];
    return target;
  }
  if (rest == target.end() ? have != named : named == 0 || have % named != 0) return std::nullopt;
  if (rest != target.end()) *rest = have / named;
  return target;
}

std::string describe(const Dimensions& shape) {
  std::string text = "[";
  for (const Dimension& axis : shape) {
    if (&axis != shape.data()) text += ", ";
    text += is_fixed(axis) ? join(axis.extent) : is_unknown(axis) ? "?" : printable(axis.symbol);
  }
  return text + ']';
}

}  // namespace sievelet::graph

#include "ops/stack.hpp"

#include "weights/format.hpp"

namespace sievelet {
namespace {

using Packed = Weight::Packed;

/// The rows that a weight's windows are multiples of, or 0 if it has none.
int granule_of(const Packed& weight) {
  const int granule = weights::granule_of(weight.layout);
  if (granule == 0 || weight.has_gate || weight.rows == 0) return 0;
  return weight.rows % granule == 0 ? granule : 0;
}

Packed with_layout(Packed weight, const Layout& layout) {
  weight.layout = layout;
  weight.rows = layout.features;
  return weight;
}

Weight weight_of(const Packed& packed) { return Weight(std::make_shared<const Packed>(packed)); }

}  // namespace

std::optional<Weight> window(const Weight& weight, int64_t first, int64_t rows, bool gated) {
  const Packed& whole = weight.packed();
  const int granule = granule_of(whole);
  if (granule == 0 || first % granule != 0 || rows % (gated ? 2 * granule : granule) != 0 ||
      (gated && !whole.layout.is_dense())) {
    return std::nullopt;
  }
  Packed part = with_layout(whole, weights::slice(whole.layout, first, rows));
  part.has_gate = gated;
  if (gated) part.rows /= 2;
  return weight_of(part);
}

std::optional<Weight> stack_kind(const Weight& weight) {
  const Packed& packed = weight.packed();
  if (granule_of(packed) == 0) return std::nullopt;
  weights::Image image;
  return weight_of(with_layout(packed, weights::concat(packed.layout, {}, image)));
}

Weight stack(const std::vector<Weight>& members, const Allocate& allocate) {
  std::vector<weights::Part> parts;
  parts.reserve(members.size());
  for (const Weight& member : members) {
    parts.push_back({member.packed().layout, member.device(), member.packed().data});
  }
  const Packed& first = members.at(0).packed();
  weights::Image image;
  const Packed joined = with_layout(first, weights::concat(first.layout, parts, image));
  return upload(joined, std::move(image), allocate);
}

}  // namespace sievelet

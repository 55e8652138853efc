#pragma once

#include <map>
#include <set>

#include "graph/definition.hpp"

namespace sievelet::graph {

/// Packs the two projections of a gated layer into one weight. The definition's own become views
/// of its halves, so each is still stored once.
class GatedWeights {
 public:
  explicit GatedWeights(Definition& definition) : definition_(definition) {}

  /// Why these two of the definition's weights cannot share a kernel, if they cannot.
  [[nodiscard]] std::optional<std::string> refusal(int up, int gate) const;
  const Weight& joined(int up, int gate);

 private:
  Definition& definition_;
  std::map<std::pair<int, int>, Weight> pairs_;
  std::set<int> taken_;
};

}  // namespace sievelet::graph

// Candidates on the CPU, where the layouts of the weight and x leave only one.
#include "plan/planner.hpp"

namespace sievelet::planning {
namespace {

void offer_products(const Request& request, double entries, double tokens) {
  constexpr double products_per_us = 60'000;  // of one core
  request.offer({.microseconds = entries * tokens / products_per_us});
}

double tokens_of(const ProductSize& size) { return 1.0 * size.batch * size.tokens + 2; }

double entries_of(const StripsLayout& strips) {
  return static_cast<double>(strips.steps) * std::max(strips.height, 3);
}

}  // namespace

void cpu_dense(const Request& request) {
  const Layout& layout = request.layout;
  offer_products(request, 1.0 * layout.features * layout.depth, tokens_of(request.size));
}

void cpu_sparse(const Request& request) {
  const ProductSize& size = request.size;
  if (size.token_major) return;
  offer_products(request, entries_of(request.layout.strips()),
                 1.0 * size.batch * round_up(size.tokens, 16));
}

void cpu_sparse_by_token(const Request& request) {
  if (!request.size.token_major) return;
  offer_products(request, entries_of(request.layout.strips()), tokens_of(request.size));
}

}  // namespace sievelet::planning

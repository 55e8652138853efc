// Candidates for a CSR product on a GPU. The rates are fitted to 190 products on an H100: the DLMC
// patterns and larger random ones, with 8 to 2048 tokens.
#include "core/program.hpp"
#include "plan/planner.hpp"
#include "plan/tiles.hpp"

namespace sievelet::planning {
namespace {

class CsrPlanner : Planner {
 public:
  explicit CsrPlanner(const Request& request) : Planner(request) {}

  void plan_rows() {
    constexpr int warps = 4;
    for (int width = piece; width <= 32 * piece; width *= 2) {
      const Plan plan = tiled(width, warps);
      const double groups = 32.0 * piece / width;
      const double mean =
          std::ceil(static_cast<double>(layout_.strips().steps) / layout_.features / groups);
      // Narrow tiles read many lines at once, and add up across lanes at the end.
      const double entry = 3.6 * element_ + groups;
      const double throughput =
          rounds(plan.tiles) * warps * (mean * entry + 34 + 10 * std::log2(groups));
      const double latency = static_cast<double>(layout_.strips().longest) / groups * 390;
      add(plan, throughput + latency + 500, -1500);
    }
  }

  void plan_balanced() {
    if (layout_.strips().steps > INT32_MAX) return;
    const int width = balanced::line_bytes / element_;
    const int64_t token_tiles = int64_t{size_.batch} * ceil_div(size_.tokens, width);
    for (const int sharing : {balanced::resident_blocks / 2, balanced::resident_blocks}) {
      const int64_t across = std::max<int64_t>(1, int64_t{sharing} * device_.sms / token_tiles);
      const int64_t rows =
          std::min<int64_t>(ceil_div(layout_.features, across), balanced::most_rows);
      Plan plan = tiled(width, static_cast<int>(rows));
      plan.shared_bytes = (plan.tile_features + balanced::teams) * width * 4;
      // The last run of a row is half empty.
      const double runs =
          static_cast<double>(layout_.strips().steps) / plan.feature_tiles / balanced::team_size +
          plan.tile_features / 2.0;
      const double longest = static_cast<double>(layout_.strips().longest) / balanced::team_size;
      const double share = std::ceil(std::max(runs, longest) / balanced::teams);
      const double throughput = rounds(plan.tiles) * (17 * runs + 6 * plan.tile_features + 440);
      const double waves = std::ceil(rounds(plan.tiles) / balanced::resident_blocks);
      add(plan, throughput + waves * ((share - 1) * 1130 + 370), -340);
    }
  }
};

}  // namespace

void csr(const Request& request) { CsrPlanner(request).plan_rows(); }
void csr_balanced(const Request& request) { CsrPlanner(request).plan_balanced(); }

}  // namespace sievelet::planning

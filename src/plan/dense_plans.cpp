// Candidates for a dense int8 product on a GPU.
#include "plan/cluster_tiles.hpp"
#include "plan/persistent.hpp"
#include "plan/planner.hpp"
#include "plan/tiles.hpp"

namespace sievelet::planning {
namespace {

class DensePlanner : Planner {
 public:
  explicit DensePlanner(const Request& request) : Planner(request) {}

  void plan_persistent() {
    for (const int features : {64, 128, 192, 256}) {
      const int unit = is_two_four_ ? persistent::column_unit<TwoFourLayout> : blocks::features;
      if (features % (size_.fused_gate != 0 ? 2 * unit : unit) != 0) continue;
      for (const int cluster : {1, 2}) {
        if (cluster == 2 && size_.tokens <= persistent::tile_tokens) continue;
        for (const bool stages_result : {true, false}) {
          if (stages_result || features == 256) add_persistent(features, cluster, stages_result);
        }
      }
    }
  }

  void add_persistent(int features, int cluster, bool stages_result) {
    const persistent::Raster raster(layout_, size_.tokens, size_.fused_gate, features, cluster,
                                    device_.processors);
    Plan plan = raster.plan(device_.shared_bytes);
    plan.staging_bytes = stages_result ? 1 : 0;
    const double products = along_k_.count * depth_tile * 128.0 * features / wgmma_int8_rate;
    const double clocks =
        rounds(plan.tiles) * (products + 6 * features) * (cluster == 1 ? 1.03 : 1);
    add(plan, clocks * (features == 64 ? 1.6 : features == 128 ? 1.1 : 1) + !stages_result, 1500);
  }

  void plan_cluster() {
    for (const int features : {64, 128}) {
      if (size_.fused_gate != 0 && features == 64) continue;
      const int fewest = ceil_div(size_.tokens, 128);
      const int narrow = ceil_div(size_.tokens, 64);
      const int filling = device_.processors / tiled(8, features).feature_tiles;
      plan_cluster(narrow, features);
      if (fewest < narrow) plan_cluster(fewest, features);
      if (fewest < filling && filling < narrow) plan_cluster(filling, features);
    }
  }

  /// The tiles share the tokens evenly, since the fullest sets the pace.
  void plan_cluster(int token_tiles, int features) {
    const int tokens = round_up(ceil_div(size_.tokens, token_tiles), 8);
    const Plan plan = tiled(tokens, features);
    for (const int cluster : {1, 2, 4, 8}) {
      const bool overfills = plan.tiles * cluster > cluster_slots(cluster);
      if (cluster > 1 && (overfills || cluster > along_k_.count)) break;
      add_cluster(plan, cluster);
    }
  }

  /// The rates are fitted to `python -m bench.products`, and to as many other shapes.
  void add_cluster(const Plan& whole, int cluster) {
    const int depth_tiles = ceil_div(along_k_.count, cluster);
    const int rows = round_up(whole.tile_tokens, 64);
    const int stage_bytes = along_k_.stage_bytes(whole.tile_tokens, whole.tile_features);
    const auto blocks = static_cast<double>(whole.tiles * cluster);
    const double load = blocks / cluster_slots(cluster);
    const double sharing = std::ceil(load);
    const double step =
        std::max({sharing * rows * whole.tile_features * (depth_tile / wgmma_int8_rate),
                  sharing * stage_bytes * (1 / 75.0), 150.0});
    const double gaps = sharing > 2 ? 1.3 : 1;  // between blocks that follow one another
    const double loading = blocks * stage_bytes * (1 / 5200.0);
    const int chunks = ceil_div(whole.tile_features / 32, cluster);
    const double exchange =
        cluster == 1 ? 0 : 300.0 * (cluster - 1) + whole.tile_tokens * whole.tile_features / 4.0;
    const double finishing = std::ceil(sharing / 2) * (2 * chunks * finish_clocks + exchange);
    // The next kernel gets its early start only where this one leaves it room.
    const double besides = 1800 * std::clamp(2 * (load - 1), 0.0, 1.0) - 500;
    if (is_beaten(depth_tiles * std::max(gaps * step, loading) + finishing + besides)) return;
    add(cluster_plan(device_, layout_, whole, cluster),
        depth_tiles * slower_of(gaps * step, loading) + finishing, besides);
  }

  void plan_sm80() {
    for (const int rows : {32, 128}) {
      const int64_t tiles = tiled(rows, 128).tiles;
      const int64_t depth_steps = size_.fused_gate != 0 ? 1 : along_k_.count;
      for_each_split(tiles, depth_steps, 2 * device_.processors, [&](int splits) {
        Plan plan = tiled(rows, 128, splits);
        plan.stages = blocks::sm80_stages(rows);
        plan.shared_bytes = plan.stages * along_k_.stage_bytes(rows, 128);
        const double sharing = rounds(plan.blocks);
        const double step = std::max(rows * 128 * depth_tile / mma_int8_rate,
                                     along_k_.stage_bytes(rows, 128) / feed_bytes_per_clock);
        const double alone = sharing == 1 ? 1.4 : 1;  // four warps leave gaps
        add(plan, sharing * alone * ceil_div(along_k_.count, splits) * step +
                      std::ceil(sharing / 2) * (rows == 32 ? 2 : 4) * finish_clocks);
      });
    }
  }

 private:
  const bool is_two_four_ = layout_.is<TwoFourLayout>();
  const BlockSteps along_k_ = BlockSteps::of(layout_);
};

}  // namespace

void dense_persistent(const Request& request) { DensePlanner(request).plan_persistent(); }
void dense_cluster(const Request& request) { DensePlanner(request).plan_cluster(); }
void dense_sm80(const Request& request) { DensePlanner(request).plan_sm80(); }

}  // namespace sievelet::planning

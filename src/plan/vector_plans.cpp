// Candidates for a column-vector product on a GPU.
#include "core/program.hpp"
#include "plan/planner.hpp"
#include "plan/tiles.hpp"

namespace sievelet::planning {
namespace {

/// What sets the pipelined band kernels apart.
struct BandCosts {
  double start;
  double step_overhead;
  double finish;  ///< of a tile
};

class VectorPlanner : Planner {
 public:
  explicit VectorPlanner(const Request& request) : Planner(request) {}

  [[nodiscard]] const SparseLayout& sparse() const {
    return layout_.is<GatherLayout>() ? layout_.gather()
                                      : static_cast<const SparseLayout&>(layout_.bands());
  }

  /// The rows of a strip that lie in one band.
  [[nodiscard]] int band_strip() const { return std::min(layout_.type.vector, bands::features); }

  [[nodiscard]] bool may_transpose() const { return size_.token_major && element_ == 2; }

  /// Calls `body` with each way to split a sparse product's K: on Hopper among the blocks of a
  /// cluster, and elsewhere through the workspace. Each comes with and without a pass that aligns
  /// x, where that could pay.
  template <class Body>
  void for_each_variant(const Plan& whole, int64_t depth_steps, Body body) const {
    const auto split = [&](int Plan::*how, int ways) {
      Plan plan = whole;
      plan.*how = ways;
      plan.tiles *= ways;
      body(plan);
      plan.aligns_x = straddles_sectors();
      if (plan.aligns_x) body(plan);
    };
    if (device_.architecture != Architecture::sm90) {
      return for_each_split(whole.tiles, depth_steps, device_.sms,
                            [&](int splits) { split(&Plan::splits, splits); });
    }
    split(&Plan::cluster, 1);
    for (const int cluster : {2, 3, 4, 8}) {
      if (whole.tiles * cluster <= cluster_slots(cluster) && cluster <= depth_steps) {
        split(&Plan::cluster, cluster);
      }
    }
  }

  /// What it takes to add up a tile across a cluster.
  [[nodiscard]] double exchange(const Plan& plan) const {
    if (plan.cluster == 1) return 0;
    return costs_.split_per_block * plan.cluster + costs_.split_per_token * plan.tile_tokens +
           (element_ == 1 ? costs_.split_int8 : 0);
  }

  /// Whether x can be read in place, but with rows that start in the middle of the L2's sectors.
  [[nodiscard]] bool straddles_sectors() const { return size_.x_alignment == 16; }

  /// Of loading so many bytes for each block. `shared_feed` is an SM's rate while all of them load.
  [[nodiscard]] double feed_clocks(const Plan& plan, double x_bytes, double weight_bytes,
                                   double shared_feed) const {
    if (straddles_sectors() && !plan.aligns_x) x_bytes *= costs_.straddling;
    const double filled = 1.0 * size_.tokens / plan.token_tiles / plan.tile_tokens;
    const double busy = static_cast<double>(plan.tiles) / rounds(plan.tiles) / device_.sms;
    return std::max(
        (std::min(filled * plan.token_tiles, 1.0) * x_bytes + weight_bytes) / costs_.lone_feed,
        busy * (filled * x_bytes + weight_bytes) / shared_feed);
  }

  /// Whether the result is feature-major, with rows that start anywhere.
  [[nodiscard]] bool has_ragged_result() const {
    return !size_.features_are_columns && size_.tokens % piece != 0;
  }

  /// What that adds to a tile.
  [[nodiscard]] double ragged_clocks(const Plan& plan) const {
    if (!has_ragged_result()) return 0;
    return costs_.ragged_store * plan.tile_tokens * plan.tile_features;
  }

  [[nodiscard]] double mean_steps(int height) const {
    return static_cast<double>(sparse().steps) / ceil_div(layout_.features, height);
  }

  /// The steps of a typical strip or band, or of the longest where nothing evens them out.
  [[nodiscard]] double steps_per_tile(const Plan& plan, int height) const {
    return std::max(mean_steps(height),
                    static_cast<double>(sparse().longest) / rounds(plan.tiles)) /
           (plan.splits * plan.cluster);
  }

  void plan_bands_sm80() {
    for (int width = 128 / element_; width <= 128; width *= 2) {
      const int stage_bytes = width * element_ / 128 * bands::box_bytes;
      const int fixed_bytes = bands::per_block * bands::ring_bytes + barrier_bytes;
      Plan plan = tiled(width, bands::features * bands::per_block);
      plan.stages = std::min(8, (device_.shared_bytes - fixed_bytes) / stage_bytes);
      plan.shared_bytes = plan.stages * stage_bytes + fixed_bytes;
      if (plan.stages >= 2) add_bands(plan, {1500, 60, (1 + width / 32.0) * finish_clocks});
    }
  }

  void plan_bands_sm90() {
    for (int width = 128 / element_; width <= 128; width *= 2) {
      Plan plan = tiled(width, bands::features * bands::per_block);
      const int boxes = width * element_ / 128;
      const auto stage_bytes = [&] {
        const int row_bytes = bands::row_bytes(layout_.type.element, layout_.type.vector);
        return bands::stage_bytes(boxes * plan.stage_depth, plan.stage_steps, row_bytes);
      };
      const auto stages = [&] { return stages_beside(least_staging_bytes, stage_bytes()); };
      const int usual = static_cast<int>(
          std::ceil(bands::per_block * mean_steps(bands::features) / layout_.depth_tiles()));
      // Few steps do not pay for a stage's barriers, so a stage takes two tiles of K if it can.
      plan.stage_depth = 2;
      plan.stage_steps = 2 * std::max({static_cast<int>(layout_.bands().fullest), usual, 1});
      if (stages() < 3) plan.stage_depth = 1, plan.stage_steps /= 2;
      // Steps that do not fit take further stages. Rare ones may, rather than cost us a stage.
      while (stages() < 3 && plan.stage_steps > usual * 5 / 4) --plan.stage_steps;
      while (stages() < 2) plan.stage_steps = ceil_div(plan.stage_steps, 2);
      size_memory(plan, stage_bytes());
      // Bytes are rearranged on their way to the tensor cores, and their accumulators scaled.
      const BandCosts costs{
          costs_.bands_start, element_ == 1 ? costs_.bands_int8_step : costs_.bands_step,
          width * (element_ == 1 ? costs_.bands_int8_finish : costs_.bands_finish)};
      add_bands(plan, costs);
      plan.transposes_x = may_transpose() && plan.stages <= bands::most_transposing_stages;
      if (plan.transposes_x) add_bands(plan, costs);
    }
  }

  /// How many stages fit beside the staging of a sparse kernel's eight warps.
  [[nodiscard]] int stages_beside(int staging_bytes, int stage_bytes) const {
    return std::min(16, (device_.shared_bytes - 8 * staging_bytes - barrier_bytes) / stage_bytes);
  }

  void size_memory(Plan& plan, int stage_bytes) const {
    const bool roomy = stages_beside(most_staging_bytes, stage_bytes) >=
                       std::min(6, stages_beside(least_staging_bytes, stage_bytes));
    plan.staging_bytes = roomy ? most_staging_bytes : least_staging_bytes;
    plan.finishes_at_once = roomy;
    plan.stages = stages_beside(plan.staging_bytes, stage_bytes);
    plan.shared_bytes = plan.stages * stage_bytes + 8 * plan.staging_bytes + barrier_bytes;
  }

  /// Deals a sparse kernel's tiles out to blocks that stay on their SMs.
  void deal_tiles(Plan& plan) const {
    plan.blocks = std::min<int64_t>(plan.tiles, device_.sms);
    if (plan.blocks == plan.tiles) return;
    // Blocks that keep their weights from round to round run faster, if it takes no more rounds.
    const int keeping = device_.sms / plan.feature_tiles * plan.feature_tiles;
    if (keeping * rounds(plan.tiles) >= static_cast<double>(plan.tiles)) plan.blocks = keeping;
    // Behind a deep tile, a burst of stores costs the next tile's loads more than it saves.
    plan.finishes_at_once &= layout_.depth_tiles() <= 8;
  }

  void add_bands(const Plan& whole, const BandCosts& costs) {
    for_each_variant(whole, layout_.depth_tiles(), [&](Plan plan) {
      deal_tiles(plan);
      // Eight warps' steps, bound by the tensor cores or by gathering from shared memory.
      const double steps = steps_per_tile(plan, bands::features);
      const double step =
          costs.step_overhead +
          plan.tile_tokens * std::max(costs_.bands_mma, costs_.bands_gather / band_strip());
      const double x_bytes = 1.0 * ceil_div(layout_.depth_tiles(), plan.splits * plan.cluster) *
                             depth_tile * plan.tile_tokens * element_;
      const double loading = feed_clocks(
          plan, x_bytes, steps * bands::per_block * bands::step_bytes, costs_.bands_feed);
      // Transposing takes its share of shared memory, and three warps can do only so much of it.
      constexpr double most_transposed_per_clock = 24;
      const double transposed = plan.transposes_x ? x_bytes : 0;
      const double products = slower_of(steps * step + transposed / costs_.transposing_rate,
                                        std::max(loading, transposed / most_transposed_per_clock));
      const double start = costs.start + (plan.transposes_x ? costs_.transposing_start : 0);
      // With one tile of tokens, no block finds its weights in the L2.
      const double cold = plan.token_tiles == 1 ? std::min(memory_clocks_ / 2, 3600.0) : 0;
      add(plan, rounds(plan.tiles) * (products + costs.finish + ragged_clocks(plan)),
          start + cold + exchange(plan));
    });
  }

  void plan_direct() {
    Plan plan = tiled(16, bands::features);
    // Idle warps would only keep the next kernel's blocks from moving in.
    const int64_t usual_steps = ceil_div(sparse().steps, plan.feature_tiles);
    plan.warps = static_cast<int>(std::clamp<int64_t>(round_up(usual_steps, 2), 2, 8));
    const double steps = steps_per_tile(plan, bands::features);
    const double gathers = static_cast<double>(bands::features) / band_strip() / element_;
    const double blocks = rounds(plan.tiles);
    const double issuing =
        blocks * steps * (costs_.direct_issue + costs_.direct_issue_per_gather * gathers) +
        (blocks - 1) * costs_.direct_block;
    const double waiting = std::ceil(blocks * plan.warps / 32) * std::ceil(steps / plan.warps) *
                           (costs_.direct_wait + costs_.direct_wait_per_gather * gathers);
    add(plan, issuing + waiting, early_start_clocks);
    if (!may_transpose()) return;
    plan.transposes_x = true;
    // Each token then lies in lines of its own.
    const double scattering =
        steps * gathers * std::min(size_.tokens, 16) * costs_.direct_scatter * (blocks + 1);
    add(plan, issuing + waiting + scattering, early_start_clocks);
  }

  void plan_small() {
    if (size_.features_are_columns) return;
    const int parts = bands::small_parts(layout_.type.vector);
    Plan plan = tiled(64, bands::features);
    const double steps = steps_per_tile(plan, bands::features);
    const double blocks = rounds(plan.tiles);
    for (plan.warps = blocks > 2 ? 4 : 8; plan.warps <= bands::most_small_warps; plan.warps *= 2) {
      const int shares = plan.warps / parts;
      plan.shared_bytes = shares * bands::small_share_bytes;
      const double waves = std::ceil(blocks * plan.warps / bands::most_small_warps);
      const double waiting = std::ceil(steps / shares / 2) * costs_.small_wait / element_ +
                             (plan.warps < 8 ? 740 : 370);
      const double issuing = blocks * steps * parts * costs_.small_issue +
                             (waves - 1) * costs_.small_wave +
                             (has_ragged_result() ? blocks * costs_.small_ragged : 0);
      const bool leaves_room =
          2 * plan.blocks * plan.warps <= int64_t{device_.sms} * bands::most_small_warps;
      add(plan, issuing + waves * waiting,
          early_start_clocks + (leaves_room ? 0 : costs_.small_crowding));
    }
  }

  /// A stage has 64 bytes of each row of the weight, which are `stage_steps` of the format's steps.
  void plan_gather(std::initializer_list<int> widths, int stage_steps) {
    const int strip = layout_.type.vector;
    for (const int width : widths) {
      for_each_variant(tiled(width, strip), sparse().longest / stage_steps / 4, [&](Plan plan) {
        const int stage_bytes = gather::stage_bytes(width, strip);
        size_memory(plan, stage_bytes);
        deal_tiles(plan);
        const bool is_int8 = stage_steps > 1;
        const double multiplying = std::max(
            gather::slots * strip * width / wgmma_half_rate,
            is_int8 ? costs_.gather_int8_stage * strip / gather::features : costs_.gather_stage);
        const int x_bytes = gather::stage_bytes(width, 0);
        const double stage = slower_of(
            multiplying, feed_clocks(plan, x_bytes, stage_bytes - x_bytes, costs_.gather_feed));
        const double products =
            std::ceil(steps_per_tile(plan, sparse().height) / stage_steps) * stage;
        const double finishing =
            width * (is_int8 ? costs_.gather_int8_finish : costs_.gather_finish) +
            ragged_clocks(plan);
        const double turn = strip == gather::features
                                ? std::max(products, (products + finishing) / 2)
                                : products + finishing;
        const double clocks = (rounds(plan.tiles) - 1) * turn + products + finishing;
        // Low strips are bound by the L2, where a long run gains more than the wait costs.
        plan.starts_early = strip > gather::features || clocks < 50'000;
        add(plan, clocks, costs_.gather_start + exchange(plan));
      });
    }
  }
};

}  // namespace

void bands_sm80(const Request& request) { VectorPlanner(request).plan_bands_sm80(); }
void bands_sm90(const Request& request) { VectorPlanner(request).plan_bands_sm90(); }
void bands_direct(const Request& request) { VectorPlanner(request).plan_direct(); }
void bands_small(const Request& request) { VectorPlanner(request).plan_small(); }
void gather_sm90(const Request& request) { VectorPlanner(request).plan_gather({64, 128, 256}, 1); }
void gather_int8(const Request& request) { VectorPlanner(request).plan_gather({256}, 2); }

}  // namespace sievelet::planning

#include "plan/conv_plans.hpp"

#include "core/errors.hpp"
#include "plan/planner.hpp"
#include "plan/slabs.hpp"
#include "plan/tiles.hpp"

namespace sievelet {
namespace {

using namespace planning;

// `ImageBackend::convolve` launches these, so the table of product kernels does not list them.
constexpr Kernel cpu_conv{"cpu_conv", Kernel::Devices::host, nullptr, nullptr, nullptr};
constexpr Kernel conv_sm80{"conv_sm80", Kernel::Devices::sm80, nullptr, nullptr, nullptr};
constexpr Kernel conv_sm90{"conv_sm90", Kernel::Devices::sm90, nullptr, nullptr, nullptr};
constexpr Kernel conv_direct{"conv_sm90_direct", Kernel::Devices::sm90, nullptr, nullptr, nullptr};
constexpr Kernel conv_paired{"conv_sm90_paired", Kernel::Devices::sm90, nullptr, nullptr, nullptr};
constexpr Kernel conv_cluster{"conv_cluster", Kernel::Devices::sm90, nullptr, nullptr, nullptr};

/// Clocks of one SM on Hopper, fitted to the plans of `bench.conv`'s layers on an H100.
namespace clocks {
constexpr double start = 3070;
constexpr double slab_pixel = 3.7;  ///< of the TMA in im2col mode
constexpr double least_atom = 140;  ///< for a warp to read and issue one
constexpr double block_atom = 66.5;
constexpr double ping_pong_atom = 80;  ///< in which the tensor cores idle
constexpr double cooperative_tile = 3140;
constexpr double ping_pong_tile = 1790;
constexpr double staged_op = 4.15;  ///< for each feature of a tile
constexpr double paired_atom = 42;
constexpr double paired_block_atom = 75;
constexpr double direct_tile = 530;
constexpr double direct_op = 3.55;
}  // namespace clocks

class ConvPlanner {
 public:
  ConvPlanner(const DeviceFacts& device, const Layout& layout, const ProductSize& size,
              const Convolution& conv, std::vector<Plan>* all)
      : device_(device), layout_(layout), size_(size), conv_(conv), all_(all) {}

  /// For a plain product, only the kernels that may beat the dense ones are asked.
  Plan best() {
    if (device_.architecture == Architecture::cpu) {
      if (is_plain_product(conv_)) return best_;
      const double product = plan_product(device_, layout_, size_).microseconds;
      offer({.kernel = &cpu_conv, .microseconds = product * 1.1});
      return best_;
    }
    if (layout_.is<TwoFourLayout>()) return best_;  // which is only ever a plain product
    if (device_.architecture == Architecture::sm90) plan_sm90();
    if (is_plain_product(conv_)) return best_;
    if (std::isinf(best_.microseconds)) plan_sm80();
    if (device_.architecture == Architecture::sm90 && !layout_.type.has_zero_points) {
      Layout bare = layout_;  // so that the prediction is the same before a weight is packed
      bare.bytes = size_t(layout_.features) * layout_.depth;
      window_cluster({device_, bare, size_, Costs(), conv_cluster, best_, all_});
    }
    if (std::isinf(best_.microseconds)) {
      fail("the result has more than 2^31 tiles, which is the limit");
    }
    return best_;
  }

 private:
  void offer(const Plan& plan) {
    if (plan.tiles > INT32_MAX - 1024) return;
    if (plan.microseconds < best_.microseconds) best_ = plan;
    if (all_ != nullptr) all_->push_back(plan);
  }

  void offer(Plan plan, const Kernel& kernel, double busy) {
    const double input = 1.0 * conv_.x.batch * conv_.x.channels *
                         std::min(conv_.down.input, conv_.down.output * conv_.down.size) *
                         conv_.across.input;
    const double bytes = input + 1.0 * layout_.features * layout_.depth +
                         1.0 * size_.tokens * layout_.features * size_.result_bytes;
    const double memory = bytes / (device_.bytes_per_clock * memory_efficiency);
    plan.kernel = &kernel;
    plan.microseconds = (clocks::start + slower_of(busy, memory)) / device_.clocks_per_us;
    offer(plan);
  }

  void plan_sm90() {
    for (const bool shares_taps : {true, false}) {
      const Slabs slabs(conv_, shares_taps);
      if ((shares_taps && conv_.across.size == 1) || !slabs.suit(conv_)) continue;
      for (const int features : {64, 128, 192, 256}) {
        if (features > std::max(128, round_up(layout_.features, blocks::features))) break;
        add_sm90(slabs, features, 1);
        if (size_.tokens > persistent::tile_tokens && device_.max_cluster >= 2) {
          add_sm90(slabs, features, 2);
        }
      }
    }
  }

  void add_sm90(const Slabs& slabs, int features, int cluster) {
    // The dense kernels have the same epilogue, and a faster mainloop.
    if (!is_plain_product(conv_)) add_sm90(conv_sm90, slabs, features, cluster);
    // The direct epilogue has no use for the sums of windows, and only one zero point.
    if (layout_.type.has_zero_points || conv_.zero_point.row_stride != 0) return;
    if (features > std::min(128, round_up(layout_.features, blocks::features))) return;
    if (features == 64) add_sm90(conv_direct, slabs, features, cluster);
    add_sm90(conv_paired, slabs, features, cluster);
  }

  void add_sm90(const Kernel& kernel, const Slabs& slabs, int features, int cluster) {
    constexpr int reserved_bytes = 1024;  // by the system, for each block
    const int sharing = &kernel == &conv_paired ? 2 : 1;
    const persistent::Raster raster(layout_, size_.tokens, 0, features, cluster,
                                    sharing * device_.sms);
    Plan plan = raster.plan((device_.shared_bytes + reserved_bytes) / sharing - reserved_bytes);
    plan.stage_depth = slabs.taps;
    plan.staging_bytes = &kernel == &conv_sm90 ? 1 : 0;
    const int width = std::min(features, round_up(layout_.features, blocks::features));
    const int room =
        plan.shared_bytes - barrier_bytes - Slabs::direct_terms_bytes - slabs.extra_bytes();
    if (2 * (slabs.bytes + width * depth_tile) > room) return;
    const int64_t tiles = int64_t{plan.token_tiles} * plan.feature_tiles;
    const bool is_one_wave = tiles <= device_.sms;
    if (&kernel != &conv_sm90 && is_one_wave != (&kernel == &conv_direct)) return;

    const bool keeps_weights = raster.clusters % raster.feature_tiles == 0 &&
                               int64_t{width} * layout_.depth + 3 * slabs.bytes <= room;
    const double weights = keeps_weights ? 0 : 1.0 * width * layout_.depth / cluster;
    const double loading = std::max(slabs.in_tile * slabs.pixels * clocks::slab_pixel,
                                    weights / (1.5 * feed_bytes_per_clock));
    const double total = &kernel == &conv_sm90 ? staged_clocks(raster, slabs.atoms, width, loading)
                                               : direct_clocks(raster, slabs.atoms, width, loading);
    offer(plan, kernel, total * (cluster == 2 ? 1.02 : 1));
  }

  [[nodiscard]] double staged_clocks(const persistent::Raster& raster, int atoms, int width,
                                     double loading) const {
    const double products = clocks::block_atom * width / blocks::features;
    const double finishing = clocks::staged_op * width * size_.epilogue_ops;
    const double last_wave = raster.cut_tiles == 0 ? 0 : 0.5 + 0.5 / raster.parts;
    const double rounds =
        static_cast<double>(ceil_div(raster.whole_tiles, raster.clusters)) + last_wave;
    if (!raster.wants_ping_pong()) {
      const double multiplying =
          slower_of(atoms * slower_of(clocks::least_atom, products), loading);
      return rounds * (multiplying + clocks::cooperative_tile + finishing);
    }
    const double multiplying = slower_of(atoms * (clocks::ping_pong_atom + products), loading);
    const double epilogue = clocks::ping_pong_tile + 2 * finishing;
    return rounds * slower_of(multiplying, (multiplying + epilogue) / 2) + epilogue / 2;
  }

  [[nodiscard]] double direct_clocks(const persistent::Raster& raster, int atoms, int width,
                                     double loading) const {
    const double columns = 1.0 * layout_.features / raster.feature_tiles;
    const double finishing = clocks::direct_tile + clocks::direct_op * columns * size_.epilogue_ops;
    const int64_t tiles = int64_t{raster.token_groups} * raster.cluster * raster.feature_tiles;
    // Alone on its SM, a block has nothing to hide its waits behind.
    if (tiles <= device_.sms) return atoms * clocks::least_atom + 2.3 * finishing;
    const double products = clocks::paired_block_atom * width / blocks::features;
    const double multiplying = slower_of(atoms * (clocks::paired_atom + products), loading);
    const auto rounds = static_cast<double>(ceil_div(tiles, device_.sms));
    return rounds * (multiplying + finishing) + finishing / 2;
  }

  void plan_sm80() {
    constexpr int side = 128;
    Plan plan{.tile_tokens = side,
              .tile_features = side,
              .stages = blocks::sm80_stages(side),
              .token_tiles = ceil_div(size_.tokens, side),
              .feature_tiles = ceil_div(layout_.features, side)};
    plan.shared_bytes = plan.stages * blocks::stage_bytes(side, side) + window_table_bytes;
    const int64_t tiles = int64_t{plan.token_tiles} * plan.feature_tiles;
    const int64_t most =
        std::min<int64_t>({int64_t{2} * device_.sms / tiles, layout_.depth_tiles(), max_splits});
    for (plan.splits = 1; plan.splits == 1 || plan.splits <= most; plan.splits *= 2) {
      plan.blocks = plan.tiles = tiles * plan.splits;
      const auto sharing = static_cast<double>(ceil_div(plan.blocks, device_.sms));
      const double step = side * side * depth_tile / mma_int8_rate * (sharing == 1 ? 1.6 : 1.15);
      double busy = sharing * ceil_div(layout_.depth_tiles(), plan.splits) * step +
                    std::ceil(sharing / 2) * 4 * finish_clocks;
      if (plan.splits > 1) {
        busy += launch_clocks + 8.0 * plan.splits * size_.tokens * layout_.features /
                                    (feed_bytes_per_clock * device_.sms);
      }
      offer(plan, conv_sm80, busy);
    }
  }

  const DeviceFacts& device_;
  const Layout& layout_;
  const ProductSize& size_;
  const Convolution& conv_;
  std::vector<Plan>* all_;
  Plan best_{.microseconds = INFINITY};
};

}  // namespace

bool is_plain_product(const Convolution& conv) {
  const Images& x = conv.x;
  return conv.down.is_identity() && conv.across.is_identity() &&
         x.row_stride == conv.across.input * x.pixel_stride &&
         x.image_stride == conv.down.input * x.row_stride;
}

std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size, const Convolution& conv) {
  std::vector<Plan> plans;
  if (is_plain_product(conv)) plans = candidate_plans(device, layout, size);
  ConvPlanner(device, layout, size, conv, &plans).best();
  return plans;
}

Plan plan_convolution(const DeviceFacts& device, const Layout& layout, const ProductSize& size,
                      const Convolution& conv) {
  if (const int index = forced_candidate(); index >= 0) {
    const std::vector<Plan> plans = candidate_plans(device, layout, size, conv);
    return plans[index % plans.size()];
  }
  const Plan own = ConvPlanner(device, layout, size, conv, nullptr).best();
  if (!is_plain_product(conv)) return own;
  const Plan dense = plan_product(device, layout, size);
  // The two models are fitted apart. The dense one is too hopeful about a single block of features
  // or a ragged one, and ours about the rest.
  const bool is_wide =
      layout.features > blocks::features && layout.features % blocks::features == 0;
  const double margin = is_wide ? 0.9 : 1.2;
  return own.microseconds < margin * dense.microseconds ? own : dense;
}

double pass_microseconds(const DeviceFacts& device, double bytes) {
  constexpr double core_bytes_per_us = 5000;
  if (device.architecture == Architecture::cpu) return bytes / core_bytes_per_us;
  const double memory = bytes / (device.bytes_per_clock * memory_efficiency);
  return (launch_clocks + early_start_clocks + memory) / device.clocks_per_us;
}

}  // namespace sievelet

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

class ConvPlanner {
 public:
  ConvPlanner(const DeviceFacts& device, const Layout& layout, const ProductSize& size,
              const Convolution& conv, std::vector<Plan>* all)
      : device_(device), layout_(layout), size_(size), conv_(conv), all_(all) {}

  Plan best() {
    if (device_.architecture == Architecture::cpu) {
      const double product = plan_product(device_, layout_, size_).microseconds;
      offer({.kernel = &cpu_conv, .microseconds = product * 1.1});
      return best_;
    }
    if (device_.architecture == Architecture::sm90) plan_sm90();
    if (std::isinf(best_.microseconds)) plan_sm80();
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

  void offer(Plan plan, const Kernel& kernel, double clocks) {
    const double input = 1.0 * conv_.x.batch * conv_.x.channels *
                         std::min(conv_.down.input, conv_.down.output * conv_.down.size) *
                         conv_.across.input;
    const double bytes = input + 1.0 * layout_.features * layout_.depth +
                         1.0 * size_.tokens * layout_.features * size_.result_bytes;
    const double memory = bytes / (device_.bytes_per_clock * memory_efficiency);
    plan.kernel = &kernel;
    plan.microseconds = (launch_clocks + slower_of(clocks, memory)) / device_.clocks_per_us;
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
    const persistent::Raster raster(layout_, size_.tokens, 0, features, cluster,
                                    device_.processors);
    Plan plan = raster.plan(device_.shared_bytes);
    plan.stage_depth = slabs.taps;

    // The clocks of one tile. A narrow one waits for its warps to issue, not for the tensor cores.
    const double width = std::min(features, round_up(layout_.features, blocks::features));
    const double depth = 1.0 * conv_.order.rows * static_cast<double>(conv_.order.row_depth());
    const double products =
        depth * persistent::tile_tokens * std::max(width, 80.0) / wgmma_int8_rate;
    const bool keeps_weights = raster.feature_tiles == 1 && width * depth <= 96 << 10;
    const double loaded = 1.0 * slabs.in_tile * slabs.pixels * slabs.pitch +
                          (keeps_weights ? 0 : width * depth / cluster);
    const double multiplying = slower_of(products, loaded / feed_bytes_per_clock);
    const double finishing = width * (8 + size_.epilogue_ops) * 1.2;

    const double last_wave = raster.cut_tiles == 0 ? 0 : 0.3 + 0.7 / raster.parts;
    const double rounds =
        static_cast<double>(ceil_div(raster.whole_tiles, raster.clusters)) + last_wave;
    const double clocks = raster.wants_ping_pong()
                              ? rounds * slower_of(multiplying, finishing) + 1.5 * finishing
                              : rounds * (multiplying + finishing);
    offer(plan, conv_sm90, clocks + 300 * cluster);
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
    const int64_t most = std::min<int64_t>(
        {int64_t{2} * device_.processors / tiles, layout_.depth_tiles(), max_splits});
    for (plan.splits = 1; plan.splits == 1 || plan.splits <= most; plan.splits *= 2) {
      plan.blocks = plan.tiles = tiles * plan.splits;
      const auto sharing = static_cast<double>(ceil_div(plan.blocks, device_.processors));
      const double step = side * side * depth_tile / mma_int8_rate * (sharing == 1 ? 1.6 : 1.15);
      double clocks = sharing * ceil_div(layout_.depth_tiles(), plan.splits) * step +
                      std::ceil(sharing / 2) * 4 * finish_clocks;
      if (plan.splits > 1) {
        clocks += launch_clocks + 8.0 * plan.splits * size_.tokens * layout_.features /
                                      (feed_bytes_per_clock * device_.processors);
      }
      offer(plan, conv_sm80, clocks);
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
  if (is_plain_product(conv)) return plan_product(device, layout, size);
  return ConvPlanner(device, layout, size, conv, nullptr).best();
}

double pass_microseconds(const DeviceFacts& device, double bytes) {
  constexpr double core_bytes_per_us = 5000;
  if (device.architecture == Architecture::cpu) return bytes / core_bytes_per_us;
  const double memory = bytes / (device.bytes_per_clock * memory_efficiency);
  return (launch_clocks + early_start_clocks + memory) / device.clocks_per_us;
}

}  // namespace sievelet

#include "plan/planning.hpp"

#include <cmath>

#include "core/errors.hpp"
#include "plan/conv_plans.hpp"
#include "plan/planner.hpp"
#include "weights/format.hpp"

namespace sievelet {
namespace {

using namespace planning;

thread_local int forced_index = -1;

constexpr Costs fitted;

Plan best_plan(const DeviceFacts& device, const Layout& layout, const ProductSize& size,
               const Costs& costs = fitted, std::vector<Plan>* all = nullptr) {
  Plan plan{.microseconds = INFINITY};
  for (const Kernel& kernel : kernels()) {
    if (!kernel.runs_on(device) || !kernel.takes(layout)) continue;
    kernel.candidates({device, layout, size, costs, kernel, plan, all});
  }
  if (std::isinf(plan.microseconds))
    fail("the result has more than 2^31 tiles, which is the limit");
  return plan;
}

}  // namespace

std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size, const Costs& costs) {
  std::vector<Plan> plans;
  best_plan(device, layout, size, costs, &plans);
  return plans;
}

std::vector<Plan> candidate_plans(const DeviceFacts& device, const Layout& layout,
                                  const ProductSize& size) {
  return candidate_plans(device, layout, size, fitted);
}

Plan plan_product(const DeviceFacts& device, const Layout& layout, const ProductSize& size) {
  if (forced_index < 0) return best_plan(device, layout, size);
  const std::vector<Plan> plans = candidate_plans(device, layout, size);
  return plans[forced_index % plans.size()];
}

void force_candidate(int index) { forced_index = index; }

int forced_candidate() { return forced_index; }

int64_t most_split_sums(const DeviceFacts& device) {
  // Splits never do more than fill the device, with tiles of at most 32 K sums to an SM.
  return device.architecture == Architecture::cpu ? 0 : int64_t{device.sms} << 15;
}

double dense_microseconds(const DeviceFacts& device, const Layout& layout,
                          const ProductSize& size) {
  const double entries = static_cast<double>(layout.features) * layout.depth;
  const double tokens = static_cast<double>(size.batch) * size.tokens;
  const int element = layout.type.element_bytes();
  if (device.architecture == Architecture::cpu || layout.type.accumulator() == DType::int32) {
    const Layout dense = weights::typical_layout(device.architecture, DType::int8, layout.features,
                                                 layout.depth, 0, 1);
    return plan_product(device, dense, {.tokens = static_cast<int32_t>(tokens)}).microseconds;
  }
  // What the vendor's library reaches.
  const double tensor_rate = device.architecture == Architecture::sm90 ? wgmma_half_rate : 900;
  const double products = entries * tokens / (element == 2 ? tensor_rate : 100) / device.sms;
  const double bytes = (entries + tokens * (layout.depth + layout.features)) * element;
  const double memory = bytes / (device.bytes_per_clock * memory_efficiency);
  return (1.75 * launch_clocks + slower_of(products, memory)) / device.clocks_per_us;
}

std::string describe(const Plan& plan) {
  std::string text(plan.kernel->name);
  if (plan.tile_tokens == 0) return text;
  text += join(", tiles of ", plan.tile_tokens, " tokens x ", plan.tile_features, " features");
  if (plan.transposes_x) text += ", transposing x";
  if (plan.aligns_x) text += ", aligning x";
  if (plan.kernel->name.starts_with("conv_sm90")) {
    text += plan.stage_depth > 1 ? ", a slab for each filter row" : ", a slab for each tap";
  }
  if (plan.splits > 1) text += join(", K split ", plan.splits, " ways");
  if (plan.cluster > 1) text += join(", clusters of ", plan.cluster);
  text += join(", ", plan.blocks, plan.blocks == 1 ? " block" : " blocks");
  return plan.warps > 0 ? text + join(" of ", plan.warps, " warps") : text;
}

}  // namespace sievelet

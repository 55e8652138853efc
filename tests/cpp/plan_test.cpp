// The planner, for GPUs that need not be here.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "device/reported.hpp"
#include "plan/epilogue_cost.hpp"
#include "plan/kernels.hpp"
#include "plan/nms.hpp"
#include "plan/planning.hpp"
#include "plan/tiles.hpp"
#include "weights/format.hpp"

namespace sievelet {
namespace {

const DeviceFacts h100{Architecture::sm90, "H100", 90, 132, 232'448, 50 << 20, 1690, 1980};
const DeviceFacts a100{Architecture::sm80, "A100", 80, 108, 166'912, 40 << 20, 1100, 1410};
const DeviceFacts a10{Architecture::sm80, "A10", 86, 72, 101'376, 6 << 20, 354, 1695};

DeviceFacts part_of_h100(int sms, int max_cluster) {
  DeviceFacts part = h100;
  part.name = "H100, " + std::to_string(sms) + " SMs";
  part.sms = sms;
  part.max_cluster = max_cluster;
  return part;
}

/// Other GPUs as their drivers might report them, and green contexts on an H100.
std::vector<DeviceFacts> other_gpus() {
  const auto sm80 = [](const ReportedGpu& gpu) { return facts_from(gpu, Architecture::sm80); };
  return {sm80({"A100", 80, 108, 166'912, 40 << 20, 1'410'000, 1'215'000, 5120}),
          sm80({"A100 MIG 1g.5gb", 80, 14, 166'912, 5 << 20, 1'410'000, 1'215'000, 640}),
          sm80({"L4", 89, 58, 101'376, 48 << 20, 2'040'000, 6'251'000, 192}),
          sm80({"RTX 5090", 120, 170, 101'376, 96 << 20, 2'407'000, 14'001'000, 512}),
          sm80({"Orin", 87, 16, 166'912, 4 << 20, 1'300'000, 1'300'000, 256}),
          sm80({"Thor", 110, 20, 232'448, 32 << 20, 1'049'000, 0, 0}),
          sm80({"no figures", 80}),
          facts_from({"H100 MIG 1g.10gb", 90, 16, 232'448, 6 << 20, 1'980'000, 2'619'000, 640},
                     Architecture::sm90),
          part_of_h100(64, 8),
          part_of_h100(16, 8),
          part_of_h100(2, 2),
          part_of_h100(2, 1)};
}

Layout layout_for(const DeviceFacts& device, DType dtype, int vector, int features, int depth,
                  double density = 0.25) {
  return weights::typical_layout(device.architecture, dtype, features, depth, vector,
                                 vector == 0 ? 1 : density);
}

void expect_to_fit(const DeviceFacts& device, const Layout& layout, const ProductSize& size) {
  const int tokens = size.tokens;
  const std::vector<Plan> plans = candidate_plans(device, layout, size);
  ASSERT_FALSE(plans.empty());
  // Choosing skips the candidates that cannot win.
  EXPECT_DOUBLE_EQ(plan_product(device, layout, size).microseconds,
                   std::ranges::min(plans, {}, &Plan::microseconds).microseconds);
  for (const Plan& plan : plans) {
    SCOPED_TRACE(describe(plan));
    EXPECT_LE(plan.shared_bytes, device.shared_bytes);
    EXPECT_GE(int64_t{plan.token_tiles} * plan.tile_tokens, tokens);
    EXPECT_GE(int64_t{plan.feature_tiles} * plan.tile_features, layout.features);
    EXPECT_GT(plan.blocks, 0);
    EXPECT_EQ(plan.blocks % plan.cluster, 0);
    EXPECT_LE(plan.cluster, device.max_cluster);
    EXPECT_GT(plan.microseconds, 0);
    EXPECT_TRUE(std::isfinite(plan.microseconds));
    EXPECT_TRUE(!plan.finishes_at_once || plan.staging_bytes == most_staging_bytes);
    if (plan.transposes_x) {
      EXPECT_TRUE(size.token_major && is_half(layout.type.element));
      EXPECT_LE(plan.stages, bands::most_transposing_stages);
    }
    if (plan.staging_bytes > 0 && plan.cluster > 1) {  // the stages take seven warps' sums
      EXPECT_GE(plan.shared_bytes - 8 * plan.staging_bytes - barrier_bytes, 7 * 128 * 128);
    }
    if (plan.splits == 1) continue;
    EXPECT_LE(plan.splits * int64_t{round_up(tokens, 8)} * round_up(layout.features, 8),
              most_split_sums(device));
  }
}

TEST(Planner, EveryCandidateFitsItsDevice) {
  std::vector<DeviceFacts> devices = other_gpus();
  devices.insert(devices.end(), {h100, a10});
  for (const DeviceFacts& device : devices) {
    SCOPED_TRACE(device.name);
    for (const int vector : {0, 1, 8, 32, 64, 128}) {
      for (const int features : {1, 1000, 50'257}) {
        for (const int depth : {5, 768, 13'653}) {
          for (const int tokens : {1, 63, 65, 300, 100'000}) {
            for (const DType dtype : {DType::int8, DType::float16}) {
              const Layout layout = layout_for(device, dtype, vector, features, depth);
              expect_to_fit(device, layout, {.tokens = tokens, .features_are_columns = false});
              expect_to_fit(device, layout, {.tokens = tokens, .token_major = true});
            }
          }
        }
      }
    }
  }
}

TEST(Planner, FewTilesSplitK) {
  const auto plan = [](const DeviceFacts& device, int tokens, int features, int depth) {
    return plan_product(device, layout_for(device, DType::int8, 0, features, depth),
                        {.tokens = tokens});
  };
  EXPECT_EQ(plan(h100, 4096, 4096, 4096).kernel->name, "dense_persistent");
  EXPECT_EQ(plan(h100, 300, 1024, 12'544).kernel->name, "dense_cluster");
  EXPECT_GT(plan(h100, 300, 1024, 12'544).cluster, 1);
  EXPECT_GT(plan(a100, 300, 1024, 12'544).splits, 1);
}

TEST(Planner, OnlyFewTokensGatherDirectly) {
  for (const DType dtype : {DType::int8, DType::float16}) {
    const Layout layout = layout_for(h100, dtype, 32, 3072, 768);
    EXPECT_EQ(plan_product(h100, layout, {.tokens = 16}).kernel->name, "bands_direct");
    EXPECT_EQ(plan_product(h100, layout, {.tokens = 512}).kernel->name, "bands_sm90");
  }
}

TEST(Planner, OneTokenStreamsALargeWeightDirectly) {
  const Layout layout = layout_for(h100, DType::float16, 32, 11'008, 4096);
  EXPECT_EQ(plan_product(h100, layout, {.tokens = 1}).kernel->name, "bands_direct");
}

TEST(Planner, AKernelTransposesXWhereFewBlocksShareIt) {
  const auto transposes = [](const DeviceFacts& device, int features) {
    const Layout layout = layout_for(device, DType::float16, 32, features, 4096);
    return plan_product(device, layout, {.tokens = 4096, .token_major = true}).transposes_x;
  };
  EXPECT_TRUE(transposes(h100, 512));
  EXPECT_FALSE(transposes(h100, 16'384));
  EXPECT_FALSE(transposes(a100, 512));
}

TEST(Planner, BlocksKeepTheirWeightsUnlessThatAddsARound) {
  const auto blocks = [](int features, int tokens) {
    const Layout layout = layout_for(h100, DType::float16, 64, features, 4096);
    return plan_product(h100, layout, {.tokens = tokens}).blocks;
  };
  EXPECT_EQ(blocks(64 * 43, 256 * 12), 3 * 43);
  EXPECT_EQ(blocks(64 * 80, 256 * 16), 132);
  EXPECT_EQ(blocks(64 * 200, 256 * 16), 132);
}

TEST(Planner, OnlySmallFeatureMajorResultsDoWithoutAPipeline) {
  const Layout layout = layout_for(h100, DType::float16, 16, 768, 512);
  const auto kernel = [&](int tokens, bool features_are_columns) {
    return plan_product(h100, layout,
                        {.tokens = tokens, .features_are_columns = features_are_columns})
        .kernel->name;
  };
  EXPECT_EQ(kernel(320, false), "bands_small");
  EXPECT_NE(kernel(320, true), "bands_small");
  EXPECT_EQ(kernel(8192, false), "bands_sm90");
}

TEST(Planner, FewLongCsrRowsAreSharedOut) {
  const auto kernel = [](int features, int depth, double density) {
    const Layout layout = layout_for(h100, DType::float32, 1, features, depth, density);
    return plan_product(h100, layout, {.tokens = 256}).kernel->name;
  };
  EXPECT_EQ(kernel(100, 3000, 0.2), "csr_balanced");
  EXPECT_EQ(kernel(30'000, 1000, 0.005), "csr");
}

TEST(Planner, KnowsWhenDenseIsFaster) {
  const ProductSize size{.tokens = 4096};
  const auto gain = [&](int vector, double density) {
    const Layout layout = layout_for(h100, DType::float16, vector, 4096, 4096, density);
    return dense_microseconds(h100, layout, size) / plan_product(h100, layout, size).microseconds;
  };
  EXPECT_GT(gain(32, 0.25), 1.5);
  EXPECT_LT(gain(8, 0.75), 1);
  EXPECT_LT(gain(1, 0.25), 1);
}

TEST(Planner, CountsAnEpiloguesWork) {
  const View residual(nullptr, DType::float16, {5, 8});
  const View row(nullptr, DType::float32, {8});
  const Epilogue chain = Epilogue().relu().add(residual).add(row);
  EXPECT_EQ(result_bytes(chain, residual.shape), 4);
  EXPECT_EQ(result_bytes(chain.quantize(0.5), residual.shape), 3);
  EXPECT_EQ(epilogue_ops({}), 0);
  EXPECT_GT(epilogue_ops(Epilogue().gelu()), epilogue_ops(chain));
}

TEST(Planner, NmsScratchCoversSmallerJobsAndIsLinear) {
  const size_t most = most_nms_bytes(h100, 200, 5000, 1);
  for (const int images : {1, 2, 66, 132, 200}) {
    const NmsPlan plan =
        plan_nms(h100, {.images = images, .box_count = 5000, .top_k = 9, .max_out = 5000});
    EXPECT_LE(plan.bytes(), most);
    EXPECT_LE(plan.teams * plan.team_size, h100.sms);
  }
  EXPECT_LT(most_nms_bytes(h100, 1, 1'000'000, 1), size_t{256} << 20);
}

TEST(Planner, NmsFitsAnyDeviceAndTheWholeDevicesWorkspace) {
  for (const DeviceFacts& device : other_gpus()) {
    for (const int images : {1, 3, 20, 200}) {
      for (const int boxes : {1, 250, 300, 384, 5000}) {
        SCOPED_TRACE(testing::Message() << device.name << ": " << images << " x " << boxes);
        const NmsJob job{.images = images, .box_count = boxes, .max_out = boxes};
        const NmsPlan plan = plan_nms(device, job);
        EXPECT_LE(plan.teams * plan.team_size, device.sms);
        EXPECT_LE(plan.clustered ? plan.team_size : 1, device.max_cluster);
        if (device.capability == 90) {
          EXPECT_LE(plan.bytes(), plan_nms(h100, job).bytes());
        }
      }
    }
  }
}

TEST(Planner, AMissingFigureGetsATypicalValue) {
  const auto gigabytes_per_second = [](const DeviceFacts& device) {
    return device.bytes_per_clock * device.clocks_per_us / 1000;
  };
  const std::vector<DeviceFacts> gpus = other_gpus();
  const auto named = [&](const char* name) {
    return *std::ranges::find(gpus, name, &DeviceFacts::name);
  };
  EXPECT_NEAR(gigabytes_per_second(named("A100")), 1555, 1);
  EXPECT_GT(gigabytes_per_second(named("Thor")), 100);
  EXPECT_LT(gigabytes_per_second(named("Thor")), 600);
}

}  // namespace
}  // namespace sievelet

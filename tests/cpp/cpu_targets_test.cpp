// The CPU kernels, once for each set of vector instructions that this machine has.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "cpu/kernels.hpp"
#include "support.hpp"

namespace sievelet::test {
namespace {

struct Target {
  const char* name;
  int64_t bits;
  bool dot_products = false;
};

std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

TEST(DotProducts, ServeTargetsThatLaterHighwaysPrefer) {
  // Highway 1.2's AVX3_ZEN4, AVX3_SPR and NEON_BF16.
  for (const int bit : {6, 4, 26}) {
    if ((bit == 26) != (HWY_ARCH_ARM != 0)) continue;
    EXPECT_EQ(cpu::has_dot_products(int64_t{1} << bit),
              cpu::has_dot_products(HWY_ARCH_ARM ? HWY_NEON : HWY_AVX3));
  }
}

class CpuTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    const auto [name, bits, dot_products] = GetParam();
    if ((hwy::SupportedTargets() & bits) == 0 || (dot_products && !cpu::has_dot_products(bits))) {
      GTEST_SKIP() << "this processor lacks it";
    }
    hwy::SetSupportedTargetsForTest(bits);
    cpu::allow_dot_products(dot_products);
  }

  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    cpu::allow_dot_products(true);
  }

  static std::vector<double> run(const Operand& x, const Weight& w, DType dtype, bool feature_major,
                                 const ProductOptions& options = {}) {
    const View& values = *x.values.array;
    Operand transposed = x;
    transposed.values = values.transposed();
    const Array y(dtype, {values.shape[0], w.shape()[0]});
    const Array workspace =
        dirty_workspace(std::max(linear_workspace(x, w), spmm_workspace(w, transposed)));
    if (feature_major) {
      spmm({.workspace = workspace.bytes()}, w, transposed, y.transposed(), options);
    } else {
      linear({.workspace = workspace.bytes()}, x, w, y, options);
    }
    return values_of(y);
  }
};

TEST_P(CpuTarget, IntegerSumsAreExact) {
  for (const DType dtype : {DType::int8, DType::uint8}) {
    for (const int vector : {dense_vector, 2, 32}) {
      const Array weight = random_array(DType::int8, {70, 1163});
      thin_out(weight, std::max(vector, 1), -7);
      const Weight w = pack(Quantized{weight, 1, -7}, {.vector = vector});
      for (const int64_t tokens : {1, 101}) {
        const Array x = random_array(dtype, {tokens, 1163});
        EXPECT_EQ(run(Quantized{x, 1, 3}, w, DType::int32, tokens == 1),
                  product_of(x, weight, 3, -7));
        EXPECT_EQ(run(Quantized{x, 1, 3}, w, DType::int32, tokens > 1),
                  product_of(x, weight, 3, -7));
      }
    }
  }
}

TEST_P(CpuTarget, TheEndsOfTheRangeDoNotSaturate) {
  for (const int vector : {dense_vector, 1, 16}) {
    const Array weight(DType::int8, {4, 2050});
    for (int64_t i = 0; i < weight.shape.elements(); ++i) {
      store_as(weight.data, weight.dtype, i, (i / 2050 >> i % 2 & 1) != 0 ? 127 : -128);
    }
    for (const DType dtype : {DType::int8, DType::uint8}) {
      const Array x(dtype, {4, 2050});
      for (int64_t i = 0; i < x.shape.elements(); ++i) {
        store_as(x.data, dtype, i, lowest_of(dtype) + 255 * (i / 2050 >> i % 2 & 1));
      }
      for (const int zero : {0, -128, 127}) {
        const Weight w = pack(Quantized{weight, 1, zero}, {.vector = vector});
        EXPECT_EQ(run(Quantized{x}, w, DType::int32, false), product_of(x, weight, 0, zero));
      }
    }
  }
}

/// Every size of patch has a kernel of its own.
TEST_P(CpuTarget, AnyNumberOfTokensIsRight) {
  for (const int vector : {dense_vector, 1, 2, 8, 16, 64}) {
    const Array weight = random_array(DType::int8, {67, 37});
    const Weight w = pack(Quantized{weight}, {.vector = vector});
    for (int64_t tokens = 1; tokens < 70; tokens += tokens < 13 ? 1 : 7) {
      const Array x = random_array(DType::int8, {tokens, 37});
      EXPECT_EQ(run(Quantized{x}, w, DType::int32, false), product_of(x, weight)) << tokens;
    }
  }
}

/// More features than a tile has, and columns that need more than 16 bits.
TEST_P(CpuTarget, WideAndDeepWeightsAreRight) {
  for (const Shape& shape : {Shape{1100, 800}, Shape{17, 66'000}}) {
    for (const int vector : {1, 32}) {
      const Array weight = random_array(DType::float32, shape);
      thin_out(weight, vector);
      const Array x = random_array(DType::float32, {7, shape[1]});
      EXPECT_EQ(run(x, pack(View(weight), {.vector = vector}), DType::float32, false),
                product_of(x, weight));
    }
  }
}

TEST_P(CpuTarget, RoundedSumsDoNotDependOnTheThreads) {
  const auto fractions = [](const Shape& shape) {
    Array array = random_array(DType::float32, shape);
    for (float& value : array.as<float>()) value /= 7;
    return array;
  };
  const Array x = fractions({70, 1100});
  for (const int vector : {1, 4, 32}) {
    const Array weight = fractions({100, 1100});
    thin_out(weight, vector);
    const Weight w = pack(View(weight), {.vector = vector});
    set_num_threads(1);
    const auto alone = run(x, w, DType::float32, false);
    for (const int threads : {2, 5}) {
      set_num_threads(threads);
      EXPECT_EQ(run(x, w, DType::float32, false), alone);
    }
  }
  set_num_threads(1);
}

TEST_P(CpuTarget, FloatProductsAreRight) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const int vector : {1, 4, 16, 128}) {
      const Array weight = random_array(dtype, {131, 1100});
      thin_out(weight, vector);
      const Weight w = pack(View(weight), {.vector = vector});
      const Array x = random_array(dtype, {67, 1100});
      const auto expected = product_of(x, weight);
      EXPECT_EQ(run(x, w, DType::float32, false), expected);
      EXPECT_EQ(run(x, w, DType::float32, true), expected);
    }
  }
}

TEST_P(CpuTarget, ResultsDependOnNeitherTheThreadsNorTheTarget) {
  const Weight w = pack(Quantized{random_array(DType::int8, {300, 200}), 0.001});
  const Array x = random_array(DType::float16, {90, 200});
  const ProductOptions options{.epilogue = Epilogue().gelu().quantize(0.01).tanh()};
  set_num_threads(3);
  const auto first = run(x, w, DType::float32, false, options);
  set_num_threads(1);
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_EQ(run(x, w, DType::float32, false, options), first);
}

TEST_P(CpuTarget, NmsKeepsEveryOtherLinkOfAChain) {
  constexpr int64_t count = 101;
  std::vector<float> rows;
  std::vector<double> expected(count, -1);
  for (int i = 0; i < count; ++i) {
    const auto left = static_cast<float>(i);
    rows.insert(rows.end(), {left, 0, left + 10, 10, -left});
    if (i % 2 == 0) expected[i / 2] = i;
  }
  const View record(rows.data(), DType::float32, {count, 5});
  const Array indices(DType::int64, {count});
  const Array workspace = dirty_workspace(nms_workspace(Device::cpu(), 1, count));
  nms({.workspace = workspace.bytes()}, record.slice(1, 0, 4), record.select(1, 4),
      {indices, Array(DType::int64, {})}, {.iou_threshold = 0.7});
  EXPECT_EQ(values_of(indices), expected);
}

/// Enough boxes for several waves, and for full blocks in each bucket of classes.
TEST_P(CpuTarget, NmsOfACrowdIsGreedy) {
  constexpr int64_t count = 3000;
  std::mt19937 random(5);
  const auto pick = [&](unsigned end) { return static_cast<float>(random() % end); };
  std::vector<std::array<float, 6>> rows(count);
  for (auto& row : rows) {
    const float left = pick(300);
    const float top = pick(200);
    row = {left, top, left + pick(20), top + pick(20), pick(500), pick(3)};
  }
  rows[7][2] = infinity;
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return rows[a][4] > rows[b][4]; });
  const View record(rows.data(), DType::float32, {count, 6});
  const Array workspace = dirty_workspace(nms_workspace(Device::cpu(), 1, count));
  for (const bool by_class : {false, true}) {
    std::vector<double> expected;
    for (const int index : order) {
      const auto suppresses = [&, &b = rows[index]](double kept) {
        const auto& a = rows[static_cast<size_t>(kept)];
        const float shared = std::max(0.0F, std::min(a[2], b[2]) - std::max(a[0], b[0])) *
                             std::max(0.0F, std::min(a[3], b[3]) - std::max(a[1], b[1]));
        const float areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
        return (!by_class || a[5] == b[5]) && shared / (areas - shared) > 0.25F;
      };
      if (std::ranges::none_of(expected, suppresses)) expected.push_back(index);
    }
    for (const int64_t max_out : {count, int64_t{600}}) {
      NmsOptions options{.iou_threshold = 0.25};
      if (by_class) options.classes = record.select(1, 5);
      const Array indices(DType::int64, {max_out});
      set_num_threads(max_out == count ? 3 : 1);
      nms({.workspace = workspace.bytes()}, record.slice(1, 0, 4), record.select(1, 4),
          {indices, Array(DType::int64, {})}, options);
      expected.resize(max_out, -1);
      EXPECT_EQ(values_of(indices), expected);
    }
  }
}

/// So many are kept that all but the first wave go into a tree.
TEST_P(CpuTarget, NmsKeepsTheFirstBoxOfEachSpot) {
  constexpr int64_t count = 12'000;
  set_num_threads(1);
  for (const DType dtype : {DType::float32, DType::float64}) {
    std::mt19937 random(6);
    const Array record(dtype, {count, 5});
    std::set<unsigned> spots;
    std::vector<double> expected;
    for (int64_t box = 0; box < count; ++box) {
      const unsigned spot = random() % 10'000;
      const unsigned left = spot % 100 * 200 + random() % 2;
      const unsigned top = spot / 100 * 200;
      const unsigned side = 10 + spot % 170;
      int64_t at = 5 * box;
      for (const unsigned edge : {left, top, left + side, top + side}) {
        store_as(record.data, dtype, at++, edge);
      }
      store_as(record.data, dtype, at, -box);
      if (spots.insert(spot).second) expected.push_back(static_cast<double>(box));
    }
    const Array indices(DType::int64, {count});
    const Array workspace = dirty_workspace(nms_workspace(Device::cpu(), 1, count));
    nms({.workspace = workspace.bytes()}, record.slice(1, 0, 4), record.select(1, 4),
        {indices, Array(DType::int64, {})}, {.iou_threshold = 0.7});
    expected.resize(count, -1);
    EXPECT_EQ(values_of(indices), expected);
  }
}

INSTANTIATE_TEST_SUITE_P(
    On, CpuTarget,
    testing::Values(Target{"Avx512Vnni", HWY_AVX3, true}, Target{"Avx512", HWY_AVX3},
                    Target{"Avx2Vnni", HWY_AVX2, true}, Target{"Avx2", HWY_AVX2},
                    Target{"NeonDot", HWY_NEON, true}, Target{"Neon", HWY_NEON},
                    Target{"Portable", HWY_SCALAR | HWY_EMU128}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace sievelet::test

// The CPU kernels, once for each set of vector instructions that this machine has.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "support.hpp"

namespace sievelet::test {
namespace {

class CpuTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) GTEST_SKIP() << "this processor lacks it";
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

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

std::string target_name(const testing::TestParamInfo<int64_t>& info) {
  return info.param == HWY_AVX3_DL ? "Vnni"
         : info.param == HWY_AVX3  ? "Avx512"
         : info.param == HWY_AVX2  ? "Avx2"
         : info.param == HWY_NEON  ? "Neon"
                                   : "Portable";
}

INSTANTIATE_TEST_SUITE_P(On, CpuTarget,
                         testing::Values(HWY_AVX3_DL, HWY_AVX3, HWY_AVX2, HWY_NEON,
                                         HWY_SCALAR | HWY_EMU128),
                         target_name);

}  // namespace
}  // namespace sievelet::test

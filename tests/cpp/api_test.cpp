// The C++ interface, on each kind of device.
#include <gtest/gtest.h>

#include "support.hpp"

namespace sievelet::test {
namespace {

class Api : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda() && devices().size() == 1) GTEST_SKIP() << "there is no GPU";
  }

  static Array here(const View& array) { return Array::copy_of(array, GetParam()); }
  static Array output(DType dtype, const Shape& shape) { return {dtype, shape, GetParam()}; }
  static Context context_with(const Array& workspace) {
    return {.device = GetParam(), .workspace = workspace.bytes()};
  }
};

TEST_P(Api, OneWorkspaceServesEverySmallerCall) {
  for (const DType dtype : {DType::uint8, DType::float16}) {
    for (const int vector : {dense_vector, 1, 16, 64}) {
      const Array weight = random_array(dtype, {72, 1100});
      thin_out(weight, std::max(vector, 1));
      const Weight w = pack(View(weight), {.vector = vector, .device = GetParam()});
      const Array x = here(random_array(dtype, {150, 1100}));
      const Array by_feature = here(x.transposed());
      const Array for_linear = dirty_workspace(linear_workspace(x, w), GetParam());
      const Array for_spmm = dirty_workspace(spmm_workspace(w, by_feature), GetParam());
      const DType exact = is_byte(dtype) ? DType::int32 : DType::float32;
      for (const int64_t tokens : {150, 128, 33, 16, 1, 0}) {
        const Array y = output(exact, {tokens, 72});
        const auto expected = product_of(x.slice(0, 0, tokens), weight);
        linear(context_with(for_linear), x.slice(0, 0, tokens), w, y);
        EXPECT_EQ(values_of(y), expected);
        const Array transposed = output(exact, {72, tokens});
        spmm(context_with(for_spmm), w, by_feature.slice(1, 0, tokens), transposed);
        EXPECT_EQ(values_of(transposed.transposed()), expected);
      }
    }
  }
}

TEST_P(Api, ASmallWorkspaceIsRefusedBeforeAnythingIsWritten) {
  const Weight w = pack(View(here(random_array(DType::int8, {8, 8}))));
  const Array before = random_array(DType::float32, {2, 8});
  const Array y = here(before);
  EXPECT_THROW(linear({.device = GetParam()}, here(before), w, y), Error);
  EXPECT_EQ(values_of(y), values_of(before));
}

TEST_P(Api, AWeightCanBeRelocated) {
  const Array weight = random_array(DType::int8, {40, 70});
  const Weight first = pack(View(here(weight)));
  const Array buffer =
      here({first.buffer().data(), DType::uint8, {std::ssize(first.buffer())}, GetParam()});
  const Weight moved = first.relocated(buffer.data);
  EXPECT_EQ(moved.buffer().data(), buffer.data);
  EXPECT_EQ(values_of(moved.to_dense().values), values_of(weight));
  EXPECT_THROW((void)first.relocated(buffer.bytes().data() + 1), Error);
}

TEST_P(Api, NmsPadsItsResult) {
  const std::vector<float> rows = {0, 0, 4, 4, 0.5F, 0, 0, 4, 5, 0.9F, 9, 9, 12, 12, 0.7F};
  const Array record = here({rows.data(), DType::float32, {3, 5}});
  const Array indices = output(DType::int64, {4});
  const Array count = output(DType::int64, {});
  const Array workspace = dirty_workspace(nms_workspace(GetParam(), 1, 3), GetParam());
  nms(context_with(workspace), record.slice(1, 0, 4), record.select(1, 4), {indices, count});
  EXPECT_EQ(values_of(indices), (std::vector<double>{1, 2, -1, -1}));
  EXPECT_EQ(values_of(count), std::vector<double>{2});

  const Array scores = output(DType::float32, {4});
  soft_nms(context_with(workspace), record.slice(1, 0, 4), record.select(1, 4), {indices, count},
           scores);
  EXPECT_EQ(values_of(indices), (std::vector<double>{1, 2, 0, -1}));
  EXPECT_NEAR(values_of(scores)[2], 0.5 * (1 - 16.0 / 20), 1e-7);
}

INSTANTIATE_TEST_SUITE_P(On, Api, testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& info) { return info.param.is_cuda() ? "Gpu" : "Cpu"; });

TEST(Shapes, LimitsAreErrors) {
  EXPECT_THROW((Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}), Error);
  EXPECT_THROW((void)Shape({1LL << 40, 1LL << 40}).elements(), Error);
  EXPECT_THROW((void)Shape({-1, 2}).elements(), Error);
  EXPECT_THROW((void)View(nullptr, DType::int8, {2, 3}).slice(1, 2, 4), Error);
}

}  // namespace
}  // namespace sievelet::test

// Convolution and pooling through the C++ interface, and the Hopper kernel's slabs without a GPU.
#include <gtest/gtest.h>

#include "ops/pooling.hpp"
#include "ops/windows.hpp"
#include "plan/slabs.hpp"
#include "support.hpp"

namespace sievelet::test {
namespace {

class Conv : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda() && devices().size() == 1) GTEST_SKIP() << "there is no GPU";
  }

  static Array here(const View& array) { return Array::copy_of(array, GetParam()); }
};

TEST_P(Conv, OneWorkspaceServesSmallerImagesAndOtherStrides) {
  for (const DType dtype : {DType::uint8, DType::float16}) {
    for (const int64_t channels : {3, 160}) {
      const Array weight = random_array(DType::uint8, {24, channels, 3, 3});
      const Weight w = pack(Quantized{weight, 1, 7}, {.device = GetParam()});
      const ConvOptions options{.geometry = {.stride = {2, 1}, .padding = 1}};
      const Array planar = here(random_array(dtype, {3, channels, 9, 8}));
      const View packed = channels_last(planar.data, dtype, planar.shape, GetParam());
      const Array shared = dirty_workspace(conv2d_workspace(packed, w, options), GetParam());
      for (const View& x : {packed, View(planar), packed.slice(0, 0, 1), planar.slice(3, 2, 3)}) {
        const auto result_with = [&](const View& input, const Array& workspace) {
          const Array y(DType::float32, conv2d_shape(x.shape, w.shape(), options.geometry),
                        GetParam());
          conv2d({.device = GetParam(), .workspace = workspace.bytes()}, input, w, y, options);
          return values_of(y);
        };
        const Array copy = here(x);
        const Array own = dirty_workspace(conv2d_workspace(copy, w, options), GetParam());
        EXPECT_EQ(result_with(x, shared), result_with(copy, own));
      }
    }
  }
}

TEST_P(Conv, AnAverageCanBeQuantized) {
  const std::vector<uint8_t> pixels = {10, 13, 14, 15, 250, 250, 250, 250};
  const Array x = here({pixels.data(), DType::uint8, {1, 2, 2, 2}});
  const Array y(DType::int8, {1, 2, 1, 1}, GetParam());
  global_average_pool({.device = GetParam()}, Quantized{x, 0.5, 8}, Quantized{y, 0.25, -3});
  EXPECT_EQ(values_of(y), (std::vector<double>{7, 127}));
}

INSTANTIATE_TEST_SUITE_P(Devices, Conv, testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& each) { return each.param.is_cuda() ? "gpu" : "cpu"; });

TEST(FilterOrder, KernelsFindEachEntryWhereItWasPacked) {
  for (const Filter filter : {Filter{16, 1, 1}, {96, 3, 3}, {300, 2, 5}, {3, 7, 7}, {9, 2, 11}}) {
    const FilterOrder order = FilterOrder::of(filter, Architecture::sm90);
    const std::vector<int32_t> columns = order.columns(filter);
    for (int32_t i = 0; i < filter.entries(); ++i) {
      ASSERT_LT(columns[i], order.depth());
      const auto [row, tap, channel] = order.entry_at(columns[i]);
      const bool folds = order.fold_pitch != 0;
      EXPECT_EQ(folds ? channel % order.fold_pitch : channel, i / filter.width / filter.height);
      EXPECT_EQ(row, i / filter.width % filter.height);
      EXPECT_EQ(folds ? channel / order.fold_pitch : tap, i % filter.width);
    }
  }
}

TEST(Slabs, HoldEveryTapOfATileWhereverItStarts) {
  for (const int64_t width : {3, 7, 56, 300}) {
    for (const ConvGeometry& geometry : {ConvGeometry{1, 1, 1}, {2, 1, 1}, {5, 0, 1}, {1, 6, 6}}) {
      const Windows windows({1, 64, 9, width}, 3, geometry);
      const Convolution conv{.down = windows.down,
                             .across = windows.across,
                             .order = FilterOrder::of({64, 3, 3}, Architecture::sm90)};
      const Slabs slabs(conv, true);
      const Window& across = conv.across;
      for (int first = 0; first < across.output; ++first) {
        const int last = first + persistent::tile_tokens - 1;
        const int walked = last / across.output * slabs.row_pixels +
                           across.at(last % across.output, 2) - across.at(first);
        EXPECT_LT(walked, slabs.pixels);
      }
    }
  }
}

}  // namespace
}  // namespace sievelet::test

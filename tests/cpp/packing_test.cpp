// The GPU's formats, which are written and read on the host.
#include "ops/packing/packing.hpp"

#include <gtest/gtest.h>

#include <set>

#include "support.hpp"

namespace sievelet::test {
namespace {

struct Packed {
  Layout layout;
  packing::Image image;

  Packed(const Array& floats, Format format, DType dtype, int strip, bool has_zero_points = false)
      : layout{format, dtype,          int32_t(floats.shape[0]), int32_t(floats.shape[1]),
               strip,  has_zero_points} {
    (format == Format::bands ? packing::pack_bands : packing::pack_gather)(strips_of(floats, strip),
                                                                           layout, image);
  }

  [[nodiscard]] std::vector<double> unpacked() const {
    std::vector<float> dense(size_t(layout.features) * layout.depth);
    (layout.format == Format::bands ? packing::unpack_bands : packing::unpack_gather)(
        layout, image.bytes.data(), dense.data());
    return {dense.begin(), dense.end()};
  }
};

Format format_for(int strip) { return strip > bands::features ? Format::gather : Format::bands; }

Array pruned_ones(const Shape& shape, double sparsity, int vector) {
  return as_floats(prune(random_array(DType::float32, shape), sparsity, {.vector = vector}).mask);
}

TEST(Packing, UnevenStripsComeBack) {
  for (const int strip : {8, 16, 32, 64, 128}) {
    const Array weight = random_array(DType::float32, {301, 517});
    thin_out(weight, strip);
    EXPECT_EQ(Packed(weight, format_for(strip), DType::bfloat16, strip).unpacked(),
              values_of(weight));
  }
}

TEST(Packing, IntegersBeyondAByteTakeFurtherSlots) {
  const Array weight(DType::float32, {1, 511});
  for (int i = 0; i < 511; ++i) weight.as<float>()[i] = static_cast<float>(i - 255);
  EXPECT_EQ(Packed(weight, Format::bands, DType::int8, 8, true).unpacked(), values_of(weight));
}

TEST(Packing, ThePrunersPatternHasNoPaddingAndNoBankConflicts) {
  const Packed packed(pruned_ones({256, 1024}, 0.75, 16), Format::bands, DType::float16, 16);
  ASSERT_EQ(packed.layout.steps, 256 / 32 * 256 / 16);
  for (int64_t run = 0; run < packed.layout.steps * 4; ++run) {
    std::set<int> banks;
    for (int slot = 0; slot < 8; ++slot) {
      const int row = packed.image.bytes[packed.layout.indices + 8 * run + slot];
      EXPECT_LT(row, depth_tile);
      banks.insert(row % 8);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
}

TEST(Packing, ThePrunersPatternTakesLittleMoreThanItsValues) {
  for (const int strip : {16, 32, 64, 128}) {
    const Packed packed(pruned_ones({512, 2048}, 0.875, strip), format_for(strip), DType::float16,
                        strip);
    EXPECT_LE(packed.image.bytes.size(), 1.15 * 0.125 * 512 * 2048 * 2);
  }
}

TEST(Packing, DenseBlocksGiveEachValueItsOwnByte) {
  const Layout layout{.format = Format::blocks, .dtype = DType::int8, .features = 70, .depth = 130};
  std::set<int64_t> offsets;
  for (int i = 0; i < 70 * 130; ++i) {
    offsets.insert(packing::dense_offset(layout, i / 130, i % 130));
  }
  EXPECT_EQ(offsets.size(), 70U * 130);
  EXPECT_LT(*offsets.rbegin(), int64_t(packing::dense_bytes(layout)));
}

}  // namespace
}  // namespace sievelet::test

// The GPU's formats, which are written and read on the host.
#include "ops/packing/packing.hpp"

#include <gtest/gtest.h>

#include <set>

#include "matrix/pattern.hpp"
#include "support.hpp"

namespace sievelet::test {
namespace {

struct Packed {
  Layout layout;
  packing::Image image;

  Packed(const Array& floats, Format format, DType dtype, int strip, bool has_zero_points = false)
      : layout{format, dtype,          int32_t(floats.shape[0]), int32_t(floats.shape[1]),
               strip,  has_zero_points} {
    (format == Format::bands ? packing::pack_bands : packing::pack_gather)(
        strips_of(HostArray(floats), strip), layout, image);
  }

  [[nodiscard]] std::vector<double> unpacked() const {
    const auto read = layout.format == Format::bands ? packing::read_bands : packing::read_gather;
    return values_of(read(layout, image.bytes.data(), 0, layout.features).to_dense());
  }
};

Format format_for(int strip) { return strip > bands::features ? Format::gather : Format::bands; }

Array pruned_ones(const Shape& shape, double sparsity, int vector) {
  return prune(random_array(DType::float32, shape), sparsity, {.vector = vector}).mask;
}

TEST(Packing, UnevenStripsComeBack) {
  for (const int strip : {8, 16, 32, 64, 128}) {
    const Array weight = random_array(DType::float32, {301, 517});
    thin_out(weight, strip);
    EXPECT_EQ(Packed(weight, format_for(strip), DType::bfloat16, strip).unpacked(),
              values_of(weight));
  }
}

TEST(Packing, AGatesRowsComeBackAlone) {
  for (const int strip : {8, 32, 64}) {
    const Array weight = random_array(DType::float32, {301, 517});
    thin_out(weight, strip);
    const Packed packed(weight, format_for(strip), DType::float16, strip);
    const auto read = strip > bands::features ? packing::read_gather : packing::read_bands;
    EXPECT_EQ(values_of(read(packed.layout, packed.image.bytes.data(), 128, 100).to_dense()),
              values_of(weight.slice(0, 128, 228)));
  }
}

TEST(Packing, WidenedStripsNarrowToTheirOwnColumns) {
  const Array weight = random_array(DType::float32, {37, 300});
  thin_out(weight, 2);
  const Packed packed(weight, Format::bands, DType::float16, 8);
  Matrix narrow =
      regrouped(packing::read_bands(packed.layout, packed.image.bytes.data(), 0, 37), 2);
  drop_zero_vectors(narrow);
  const Matrix expected = strips_of(HostArray(weight), 2);
  EXPECT_EQ(narrow.offsets, expected.offsets);
  EXPECT_EQ(narrow.indices, expected.indices);
  EXPECT_EQ(narrow.values, expected.values);
}

TEST(Packing, AnArrayAndItsStripsHaveOneCensus) {
  const Array weight = random_array(DType::float32, {301, 517});
  thin_out(weight, 4);
  const HostArray host(weight);
  for (int vector = 1; vector <= 128; vector *= 2) {
    const int64_t entries = strips_of(host, vector).nnz();
    EXPECT_EQ(Census(host, {}).entries(vector), entries);
    EXPECT_EQ(Census(strips_of(host, 1)).entries(vector), entries);
  }
}

TEST(Packing, AMatrixTooWideToLoadIsRefused) {
  EXPECT_THROW(pack(Matrix{.rows = 1, .columns = INT32_MAX, .offsets = {0, 0}}), Error);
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

// The GPU's formats, which are written and read on the host.
#include <gtest/gtest.h>

#include <set>

#include "matrix/pattern.hpp"
#include "support.hpp"
#include "weights/format.hpp"

namespace sievelet::test {
namespace {

/// A weight as an H100 has it, in a buffer on the host.
struct Packed {
  Layout layout;
  weights::Image image;

  Packed() = default;
  Packed(const View& floats, DType dtype, int strip, bool has_zero_points = false)
      : layout{{dtype, Scaling::none, has_zero_points},
               int32_t(floats.shape[0]),
               int32_t(floats.shape[1])} {
    weights::choose_format(layout, Architecture::sm90, strip);
    weights::Projection whole{.strips = strips_of(HostArray(floats), layout.type.vector)};
    weights::format_of(layout).pack({&whole, 1}, layout, image);
  }

  [[nodiscard]] Matrix strips(int64_t first, int64_t rows) const {
    weights::Projection part{.first_row = first};
    weights::format_of(layout).unpack(layout, image.bytes.data(), rows, part);
    return part.strips.value();
  }

  [[nodiscard]] std::vector<double> unpacked() const {
    return values_of(strips(0, layout.features).to_dense());
  }

  [[nodiscard]] weights::Part part() const { return {layout, Device::cpu(), image.bytes.data()}; }
};

Array pruned_ones(const Shape& shape, double sparsity, int vector) {
  return prune(random_array(DType::float32, shape), sparsity, {.vector = vector}).mask;
}

TEST(Packing, UnevenStripsComeBack) {
  for (const int strip : {8, 16, 32, 64, 128}) {
    const Array weight = random_array(DType::float32, {301, 517});
    thin_out(weight, strip);
    EXPECT_EQ(Packed(weight, DType::bfloat16, strip).unpacked(), values_of(weight));
  }
}

TEST(Packing, TheBandsOfATallStripStayTogether) {
  for (const int strip : {64, 128}) {
    const Array weight = random_array(DType::int8, {4 * strip + 9, 517});
    const Array floats(DType::float32, weight.shape);
    std::ranges::copy(values_of(weight), floats.as<float>().begin());
    thin_out(floats, strip);
    std::ranges::fill(floats.as<float>().last(517), 1.0F);  // so the last strip is the longest
    const Packed packed(floats, DType::int8, strip);
    EXPECT_EQ(packed.unpacked(), values_of(floats));
    const auto* order =
        array_at<const int32_t>(packed.image.bytes.data(), packed.layout.bands().order);
    for (int place = 0; place < ceil_div(packed.layout.features, bands::features); ++place) {
      const int within = place % (strip / bands::features);
      EXPECT_EQ(order[place], order[place - within] / strip * strip + within * bands::features);
    }
  }
}

TEST(Packing, AGatesRowsComeBackAlone) {
  for (const int strip : {8, 32, 64}) {
    const Array weight = random_array(DType::float32, {301, 517});
    thin_out(weight, strip);
    const Packed packed(weight, DType::float16, strip);
    EXPECT_EQ(values_of(packed.strips(128, 100).to_dense()), values_of(weight.slice(0, 128, 228)));
  }
}

TEST(Packing, WidenedStripsNarrowToTheirOwnColumns) {
  const Array weight = random_array(DType::float32, {37, 300});
  thin_out(weight, 2);
  const Packed packed(weight, DType::float16, 8);
  Matrix narrow = regrouped(packed.strips(0, 37), 2);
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
  EXPECT_EQ(Packed(weight, DType::int8, 8, true).unpacked(), values_of(weight));
}

TEST(Packing, ThePrunersPatternHasNoPaddingAndNoBankConflicts) {
  const Packed packed(pruned_ones({256, 1024}, 0.75, 16), DType::float16, 16);
  ASSERT_EQ(packed.layout.bands().steps, 256 / 32 * 256 / 16);
  for (int64_t run = 0; run < packed.layout.bands().steps * 4; ++run) {
    std::set<int> banks;
    for (int slot = 0; slot < 8; ++slot) {
      const int row = packed.image.bytes[packed.layout.bands().indices + 8 * run + slot];
      EXPECT_LT(row, depth_tile);
      banks.insert(row % 8);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
}

TEST(Packing, ThePrunersPatternTakesLittleMoreThanItsValues) {
  for (const int strip : {16, 32, 64, 128}) {
    const Packed packed(pruned_ones({512, 2048}, 0.875, strip), DType::float16, strip);
    EXPECT_LE(packed.image.bytes.size(), 1.15 * 0.125 * 512 * 2048 * 2);
  }
}

TEST(Packing, DenseBlocksComeBack) {
  const Array weight = random_array(DType::uint8, {70, 130});
  Layout layout{OperandType::of(weight.dtype), 70, 130};
  weights::choose_format(layout, Architecture::sm90, dense_vector);
  weights::Image image;
  weights::Projection from{.values = HostArray(weight)};
  weights::format_of(layout).pack({&from, 1}, layout, image);
  const Array unpacked(weight.dtype, weight.shape);
  weights::Projection to{.values = HostArray(unpacked)};
  weights::format_of(layout).unpack(layout, image.bytes.data(), 70, to);
  EXPECT_EQ(values_of(unpacked), values_of(weight));
}

TEST(Packing, SlicesOfJoinedWeightsAreTheirRows) {
  for (const int strip : {16, 32, 64, 128}) {
    const Array weight = pruned_ones({768, 256}, 0.75, strip);
    const Packed top(weight.slice(0, 0, 256), DType::float16, strip);
    const Packed rest(weight.slice(0, 256, 768), DType::float16, strip);
    Packed joined;
    joined.layout = weights::concat(top.layout, std::array{top.part(), rest.part()}, joined.image);
    EXPECT_EQ(joined.unpacked(), values_of(weight));

    Packed last = joined;
    last.layout = weights::slice(joined.layout, 512, 256);
    EXPECT_EQ(last.unpacked(), values_of(weight.slice(0, 512, 768)));
    Packed again;
    again.layout = weights::concat(last.layout, std::array{last.part()}, again.image);
    EXPECT_EQ(again.unpacked(), last.unpacked());
  }
}

}  // namespace
}  // namespace sievelet::test

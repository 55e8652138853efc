#include "ops/packing/packing.hpp"

namespace sievelet::packing {

int64_t dense_offset(const Layout& layout, int64_t feature, int64_t column) {
  if (layout.format == Format::panels) return panels::offset(feature, column, layout.depth);
  const int64_t block = feature / blocks::features * layout.depth_tiles() + column / depth_tile;
  const int64_t row = blocks::shuffled(static_cast<int>(feature % blocks::features));
  return block * blocks::bytes + row * depth_tile + (column % depth_tile ^ row % 8 * 16);
}

size_t dense_bytes(const Layout& layout) {
  if (layout.format == Format::panels) {
    return panels::offset(round_up(layout.features, 2 * panels::features), 0, layout.depth);
  }
  return size_t(round_up(layout.features, blocks::features)) * round_up(layout.depth, depth_tile);
}

void add_pair_products(const Layout& layout, uint8_t* values) {
  for (int64_t first = 0; first < layout.features; first += panels::features) {
    const auto* quad = array_at<const int8_t>(values, panels::offset(first, 0, layout.depth));
    auto* sums = array_at<uint32_t>(values, panels::pair_products(first, layout.depth));
    for (int64_t column = 0; column < layout.depth; column += panels::depth) {
      for (int i = 0; i < panels::features; ++i, quad += panels::depth) {
        sums[i] += quad[0] * quad[1] + quad[2] * quad[3];
      }
    }
  }
}

void unpack_dense(const Layout& layout, const uint8_t* bytes, float* dense) {
  const auto* values = array_at<const int8_t>(bytes, layout.values);
  const auto* zero_points = array_at<const int32_t>(bytes, layout.zero_points);
  for (int64_t feature = 0; feature < layout.features; ++feature) {
    for (int64_t column = 0; column < layout.depth; ++column) {
      *dense++ =
          static_cast<float>(values[dense_offset(layout, feature, column)] - zero_points[feature]);
    }
  }
}

}  // namespace sievelet::packing

#include "ops/packing/packing.hpp"

namespace sievelet::packing {

int64_t dense_offset(const Layout& layout, int64_t feature, int64_t column) {
  if (layout.format == Format::panels) return panels::offset(feature, column, layout.depth);
  const int64_t block = feature / blocks::features * layout.depth_tiles() + column / depth_tile;
  const int64_t row = blocks::shuffled(static_cast<int>(feature % blocks::features));
  return block * blocks::bytes + row * depth_tile + (column % depth_tile ^ row % 8 * 16);
}

size_t dense_bytes(const Layout& layout) {
  const bool on_cpu = layout.format == Format::panels;
  return size_t(round_up(layout.features, on_cpu ? 2 * panels::features : blocks::features)) *
         round_up(layout.depth, on_cpu ? panels::depth : depth_tile);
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

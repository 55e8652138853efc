#include "ops/packing/packing.hpp"

namespace sievelet::packing {
namespace {

/// Calls `move` with the offset, column and size of each quad of a feature. Both formats keep those
/// 4 bytes together.
template <class Move>
void for_each_quad(const Layout layout, int64_t feature, const Move& move) {
  int64_t column = 0;
  for (; column + 4 <= layout.depth; column += 4) {
    move(dense_offset(layout, feature, column), column, 4);
  }
  if (column < layout.depth) move(dense_offset(layout, feature, column), column, layout.depth % 4);
}

inline void copy_flipped(const uint8_t* from, uint8_t flip, int size, uint8_t* to) {
  uint32_t quad = 0;
  std::memcpy(&quad, from, size);
  quad ^= flip * 0x01010101U;
  std::memcpy(to, &quad, size);
}

}  // namespace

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

void write_dense_row(const Layout& layout, uint8_t* values, int64_t feature, uint8_t flip,
                     const uint8_t* from) {
  for_each_quad(layout, feature, [=](int64_t offset, int64_t column, int size) {
    copy_flipped(from + column, flip, size, values + offset);
  });
}

void read_dense_row(const Layout& layout, const uint8_t* values, int64_t feature, uint8_t flip,
                    uint8_t* to) {
  for_each_quad(layout, feature, [=](int64_t offset, int64_t column, int size) {
    copy_flipped(values + offset, flip, size, to + column);
  });
}

}  // namespace sievelet::packing

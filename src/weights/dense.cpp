// The two dense formats, which differ only in where a value lies.
#include "weights/format.hpp"

namespace sievelet::weights {
namespace {

/// Where a format keeps one value, counted from `Layout::values`.
using Offset = int64_t (*)(int64_t feature, int64_t column, int64_t columns);

constexpr int64_t block_offset(int64_t feature, int64_t column, int64_t columns) {
  const int64_t block =
      feature / blocks::features * ceil_div(columns, depth_tile) + column / depth_tile;
  const int64_t row = blocks::shuffled(static_cast<int>(feature % blocks::features));
  return block * blocks::bytes + row * depth_tile + (column % depth_tile ^ row % 8 * 16);
}

inline void copy_flipped(const uint8_t* from, uint8_t flip, int size, uint8_t* to) {
  uint32_t quad = 0;
  std::memcpy(&quad, from, size);
  quad ^= flip * 0x01010101U;
  std::memcpy(to, &quad, size);
}

/// Calls `move` with the offset, the host address and the size of each four bytes of a projection.
/// Both formats keep those together.
template <Offset OffsetOf, class Move>
void for_each_quad(const Projection& projection, const Move& move) {
  const HostArray& values = projection.values;
  const int64_t depth = values.shape[1];
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    const int64_t feature = projection.first_row + row;
    uint8_t* host = static_cast<uint8_t*>(values.data) + row * values.strides[0];
    int64_t column = 0;
    for (; column + 4 <= depth; column += 4) {
      move(OffsetOf(feature, column, depth), host + column, 4);
    }
    if (column < depth) move(OffsetOf(feature, column, depth), host + column, depth % 4);
  }
}

/// Rows are padded to a multiple of `Padding`.
template <Offset OffsetOf, int Padding>
void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  layout.values = image.extend(OffsetOf(round_up(layout.features, Padding), 0, layout.depth));
  uint8_t* packed = image.bytes.data() + layout.values;
  for (const Projection& projection : projections) {
    const uint8_t flip = stored_shift(projection.values.dtype);
    for_each_quad<OffsetOf>(projection, [=](int64_t offset, const uint8_t* host, int size) {
      copy_flipped(host, flip, size, packed + offset);
    });
  }
}

void pack_panels(std::span<Projection> projections, Layout& layout, Image& image) {
  pack<panels::offset, 2 * panels::features>(projections, layout, image);
  uint8_t* packed = image.bytes.data() + layout.values;
  for (int64_t first = 0; first < layout.features; first += panels::features) {
    const auto* quad = array_at<const int8_t>(packed, panels::offset(first, 0, layout.depth));
    auto* sums = array_at<uint32_t>(packed, panels::pair_products(first, layout.depth));
    for (int64_t column = 0; column < layout.depth; column += panels::depth) {
      for (int i = 0; i < panels::features; ++i, quad += panels::depth) {
        sums[i] += quad[0] * quad[1] + quad[2] * quad[3];
      }
    }
  }
}

template <Offset OffsetOf>
void unpack(const Layout& layout, const uint8_t* bytes, int64_t /*rows*/, Projection& to) {
  const uint8_t* packed = bytes + layout.values;
  const uint8_t flip = stored_shift(to.values.dtype);
  for_each_quad<OffsetOf>(to, [=](int64_t offset, uint8_t* host, int size) {
    copy_flipped(packed + offset, flip, size, host);
  });
}

template <Offset OffsetOf>
constexpr Format dense_format(decltype(Format::pack) packer) {
  return {.pack = packer,
          .unpack = unpack<OffsetOf>,
          .granule = [](const Layout&) { return feature_padding; },
          .slice = [](Layout& layout,
                      int64_t first) { layout.values += OffsetOf(first, 0, layout.depth); },
          .concat =
              [](std::span<const Part> parts, Layout& layout, Image& image) {
                layout.values = concat_array(parts, image, [](const Layout& part) {
                  return Extent{part.values, OffsetOf(part.features, 0, part.depth)};
                });
              }};
}

}  // namespace

const Format panels_format = dense_format<panels::offset>(pack_panels);
const Format blocks_format = dense_format<block_offset>(pack<block_offset, blocks::features>);

}  // namespace sievelet::weights

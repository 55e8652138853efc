// The two dense formats, which differ only in where a value lies.
#include <array>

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

/// Both formats keep the bytes of a row together in runs, which start at multiples of their length.
constexpr int block_run = 16;

template <int Run>
void copy_flipped(const uint8_t* from, uint8_t flip, int size, uint8_t* to) {
  std::array<uint32_t, Run / 4> quads{};
  std::memcpy(quads.data(), from, size);
  for (uint32_t& quad : quads) quad ^= flip * 0x01010101U;
  std::memcpy(to, quads.data(), size);
}

/// Calls `move` with the offset, the host address and the size of each run of a projection.
template <Offset OffsetOf, int Run, class Move>
void for_each_run(const Projection& projection, const Move move) {
  const HostArray& values = projection.values;
  const int64_t depth = values.shape[1];
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    const int64_t feature = projection.first_row + row;
    uint8_t* host = static_cast<uint8_t*>(values.data) + row * values.strides[0];
    int64_t column = 0;
    for (; column + Run <= depth; column += Run) {
      move(OffsetOf(feature, column, depth), host + column, Run);
    }
    if (column < depth) move(OffsetOf(feature, column, depth), host + column, depth % Run);
  }
}

/// Rows are padded to a multiple of `Padding`.
template <Offset OffsetOf, int Run, int Padding>
void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  layout.values = image.extend(OffsetOf(round_up(layout.features, Padding), 0, layout.depth));
  uint8_t* packed = image.bytes.data() + layout.values;
  for (const Projection& projection : projections) {
    const uint8_t flip = stored_shift(projection.values.dtype);
    for_each_run<OffsetOf, Run>(projection, [=](int64_t offset, const uint8_t* host, int size) {
      copy_flipped<Run>(host, flip, size, packed + offset);
    });
  }
}

void pack_panels(std::span<Projection> projections, Layout& layout, Image& image) {
  pack<panels::offset, panels::depth, 2 * panels::features>(projections, layout, image);
  uint8_t* packed = image.bytes.data() + layout.values;
  for (int64_t first = 0; first < layout.features; first += panels::features) {
    // Read as 16-bit words, and summed apart from the image, the pairs make a loop that vectorises.
    const auto* pair = array_at<const int16_t>(packed, panels::offset(first, 0, layout.depth));
    std::array<uint32_t, 2 * panels::features> halves{};
    for (int64_t column = 0; column < layout.depth; column += panels::depth) {
      for (uint32_t& half : halves) {
        half += static_cast<int16_t>(static_cast<int8_t>(*pair) * (*pair >> 8));
        ++pair;
      }
    }
    auto* sums = array_at<uint32_t>(packed, panels::pair_products(first, layout.depth));
    for (int i = 0; i < panels::features; ++i) sums[i] = halves[2 * i] + halves[2 * i + 1];
  }
}

template <Offset OffsetOf, int Run>
void unpack(const Layout& layout, const uint8_t* bytes, int64_t /*rows*/, Projection& to) {
  const uint8_t* packed = bytes + layout.values;
  const uint8_t flip = stored_shift(to.values.dtype);
  for_each_run<OffsetOf, Run>(to, [=](int64_t offset, uint8_t* host, int size) {
    copy_flipped<Run>(packed + offset, flip, size, host);
  });
}

template <Offset OffsetOf, int Run>
constexpr Format dense_format(decltype(Format::pack) packer) {
  return {.pack = packer,
          .unpack = unpack<OffsetOf, Run>,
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

const Format panels_format = dense_format<panels::offset, panels::depth>(pack_panels);
const Format blocks_format =
    dense_format<block_offset, block_run>(pack<block_offset, block_run, blocks::features>);

}  // namespace sievelet::weights

// The two dense formats, which differ only in where a value lies.
#include <algorithm>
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
void copy_flipped(const uint8_t* from, uint8_t flip, int size, void* to) {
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

void pack_blocks(std::span<Projection> projections, Layout& layout, Image& image) {
  layout.values =
      image.extend(block_offset(round_up(layout.features, blocks::features), 0, layout.depth));
  uint8_t* packed = image.bytes.data() + layout.values;
  for (const Projection& projection : projections) {
    const uint8_t flip = stored_shift(projection.values.dtype);
    for_each_run<block_offset, block_run>(
        projection, [=](int64_t offset, const uint8_t* host, int size) {
          copy_flipped<block_run>(host, flip, size, packed + offset);
        });
  }
}

/// The sum of the products of a row's bytes 0 and 1, 2 and 3, and so on. Read as 16-bit words, the
/// pairs make a loop that vectorises.
uint32_t pair_products_of(const uint8_t* row, int64_t depth, uint8_t flip) {
  uint32_t sum = 0;
  for (int64_t pair = 0; pair < depth / 2; ++pair) {
    int16_t word = 0;
    std::memcpy(&word, row + 2 * pair, sizeof(word));
    word = static_cast<int16_t>(word ^ flip * 0x0101);
    sum += static_cast<int8_t>(word) * (word >> 8);
  }
  return sum;
}

/// Transposes a cache line of each of a panel's rows at a time, so that stores are sequential.
/// Each element of `to` is a quad.
void pack_panel(const HostArray& values, int64_t first, uint32_t* to) {
  constexpr int line = 64;
  const int64_t rows = std::min<int64_t>(panels::features, values.shape[0] - first);
  const int64_t depth = values.shape[1];
  const uint8_t flip = stored_shift(values.dtype);
  uint32_t* sums = to + panels::pair_products(0, depth) / panels::depth;
  for (int row = 0; row < rows; ++row) {
    sums[row] = pair_products_of(values.row(first + row), depth, flip);
  }
  std::array<std::array<uint32_t, line / panels::depth>, panels::features> tile{};
  const uint8_t* start = values.row(first);
  const int64_t stride = values.strides[0];
  const auto transpose = [&](int64_t column, int size) {
    for (int row = 0; row < rows; ++row) {
      copy_flipped<line>(start + row * stride + column, flip, size, tile[row].data());
    }
    for (int quad = 0; quad < ceil_div(size, panels::depth); ++quad) {
      for (const auto& row : tile) *to++ = row[quad];
    }
  };
  for (int64_t column = 0; column + line <= depth; column += line) transpose(column, line);
  tile = {};
  transpose(depth / line * line, static_cast<int>(depth % line));
}

void pack_panels(std::span<Projection> projections, Layout& layout, Image& image) {
  layout.values = image.extend(
      panels::offset(round_up(layout.features, 2 * panels::features), 0, layout.depth));
  if (layout.depth == 0) return;
  for (const Projection& projection : projections) {
    for (int64_t row = 0; row < projection.values.shape[0]; row += panels::features) {
      const size_t panel = panels::offset(projection.first_row + row, 0, layout.depth);
      pack_panel(projection.values, row,
                 array_at<uint32_t>(image.bytes.data(), layout.values + panel));
    }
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
const Format blocks_format = dense_format<block_offset, block_run>(pack_blocks);

}  // namespace sievelet::weights

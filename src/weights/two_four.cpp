// The GPU's format for 2:4 weights.
#include "matrix/two_four.hpp"

#include <algorithm>

#include "weights/blocks.hpp"
#include "weights/format.hpp"

namespace sievelet::weights {
namespace {

BlockSteps steps_of(const Layout& layout) { return BlockSteps::in<TwoFourLayout>(layout); }

/// Calls `move(offset, host, size)` for each run of a row's values and positions that a block keeps
/// together. A run is 16 bytes of values, and one thread has its positions for an instruction.
template <class Move>
void for_each_run(const Layout& layout, int64_t first_row, const TwoFourMatrix& matrix, Move move) {
  const BlockSteps steps = steps_of(layout);
  const bool is_float = is_half(layout.type.element);
  const int64_t value_bytes = matrix.values.shape[1] * layout.type.element_bytes();
  const int64_t position_bytes = matrix.positions.shape[1];
  const int64_t run_positions = is_float ? 2 : 4;
  for (int64_t row = 0; row < matrix.values.shape[0]; ++row) {
    const auto feature = static_cast<int>(first_row + row);
    const int64_t place = two_four::row_of(feature % blocks::features);
    const int64_t quad = place / 16 * 32 + place % 8 * 4;  // the first of the row's four threads
    const int64_t is_lower = place / 8 % 2;
    uint8_t* values = static_cast<uint8_t*>(matrix.values.data) + row * value_bytes;
    uint8_t* positions = static_cast<uint8_t*>(matrix.positions.data) + row * position_bytes;
    for (int64_t run = 0; 16 * run < value_bytes; ++run) {
      const int64_t block = steps.offset(feature) + run / 4 * steps.block_bytes;
      const int64_t column = run % 4;
      move(block + column * two_four::column_bytes + place * 16, values + 16 * run,
           std::min<int64_t>(16, value_bytes - 16 * run));
      const int64_t word = is_float ? (quad + column) * 4 + is_lower * 2
                                    : (quad + column % 2 * 2 + is_lower) * 8 + column / 2 * 4;
      move(block + two_four::value_bytes + word, positions + run_positions * run,
           std::min(run_positions, position_bytes - run_positions * run));
    }
  }
}

/// uint8 values are stored as int8, and the reverse.
void flip_signs(const Array& values) {
  if (values.dtype != DType::uint8) return;
  for (uint8_t& byte : values.as<uint8_t>()) byte ^= stored_shift(values.dtype);
}

int64_t bytes_of(const Layout& layout) {
  return steps_of(layout).offset(round_up(layout.features, blocks::features));
}

void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  layout.values = image.extend(bytes_of(layout));
  uint8_t* packed = image.bytes.data() + layout.values;
  // Even padding must name two different columns.
  const int block_bytes = steps_of(layout).block_bytes;
  for (int64_t block = 0; block < bytes_of(layout); block += block_bytes) {
    std::fill(packed + block + two_four::value_bytes, packed + block + block_bytes,
              leading_positions * 0x11);
  }
  for (const Projection& projection : projections) {
    const TwoFourMatrix matrix =
        compress_two_four(&projection == projections.data() ? "weight" : "gate", projection.values,
                          projection.zero_points);
    flip_signs(matrix.values);
    for_each_run(layout, projection.first_row, matrix,
                 [&](int64_t offset, const uint8_t* host, int64_t size) {
                   std::memcpy(packed + offset, host, size);
                 });
  }
}

void unpack(const Layout& layout, const uint8_t* bytes, int64_t rows, Projection& to) {
  const DType dtype = to.values.dtype;
  const TwoFourMatrix matrix{Array(dtype, {rows, 2 * int64_t{ceil_div(layout.depth, 4)}}),
                             Array(DType::uint8, {rows, ceil_div(layout.depth, 8)})};
  for_each_run(layout, to.first_row, matrix, [&](int64_t offset, uint8_t* host, int64_t size) {
    std::memcpy(host, bytes + layout.values + offset, size);
  });
  flip_signs(matrix.values);
  expand_two_four("weight", matrix, std::vector(rows, stored_shift(dtype)), to.values);
}

}  // namespace

const Format two_four_format = {
    .pack = pack,
    .unpack = unpack,
    .estimate = [](Layout& layout, double) { layout.bytes = bytes_of(layout); },
    .granule = [](const Layout&) { return feature_padding; },
    .slice =
        [](Layout& layout, int64_t first) {
          layout.values += steps_of(layout).offset(static_cast<int>(first));
        },
    .concat =
        [](std::span<const Part> parts, Layout& layout, Image& image) {
          layout.values = concat_array(parts, image, [](const Layout& part) {
            return Extent{part.values, bytes_of(part)};
          });
        }};

}  // namespace sievelet::weights

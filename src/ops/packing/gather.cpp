#include <algorithm>

#include "ops/packing/packing.hpp"

namespace sievelet::packing {
namespace {

/// The element that `wgmma` takes for a feature of the strip and a slot, counted over all steps.
int64_t value_index(int strip, int64_t slot, int64_t feature) {
  const int64_t matrix = feature / gather::features * 32 + slot % gather::slots / 16 * 16 +
                         feature % gather::features / 8 * 2 + slot / 8 % 2;
  return slot / gather::slots * gather::slots * strip + matrix * 64 + feature % 8 * 8 + slot % 8;
}

}  // namespace

void pack_gather(const Matrix& matrix, Layout& layout, Image& image) {
  std::vector<int64_t> lengths;
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    lengths.push_back(ceil_div(std::ssize(kept_columns(matrix, strip)), gather::slots));
    count_steps(layout, lengths.back());
  }
  layout.values = image.extend(layout.steps * gather::slots * layout.strip * 2);

  std::vector<int32_t> order = longest_first(lengths);
  std::vector<uint32_t> offsets = {0};
  std::vector<int32_t> columns;
  for (int32_t& strip : order) {
    for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
      for (int feature = 0; feature < layout.strip; ++feature) {
        store_as(&image.bytes[layout.values], layout.dtype,
                 value_index(layout.strip, std::ssize(columns), feature),
                 matrix.values[kept * layout.strip + feature]);
      }
      columns.push_back(matrix.indices[kept]);
    }
    offsets.push_back(offsets.back() + static_cast<uint32_t>(lengths[strip]));
    columns.resize(size_t{offsets.back()} * gather::slots, -1);
    strip *= layout.strip;
  }
  layout.indices = image.append(columns);
  layout.offsets = image.append(offsets);
  layout.order = image.append(order);
}

Matrix read_gather(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows) {
  const auto* offsets = array_at<const uint32_t>(bytes, layout.offsets);
  const auto* columns = array_at<const int32_t>(bytes, layout.indices);
  const std::vector<int32_t> places = places_of(layout, bytes, layout.strip);
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = layout.strip};
  matrix.values.reserve(layout.steps * gather::slots * layout.strip);
  for (int64_t top = first_row; top < first_row + rows; top += layout.strip) {
    const int32_t place = places[top / layout.strip];
    const int64_t end = int64_t{offsets[place + 1]} * gather::slots;
    for (int64_t slot = int64_t{offsets[place]} * gather::slots; slot < end && columns[slot] >= 0;
         ++slot) {
      matrix.indices.push_back(columns[slot]);
      for (int feature = 0; feature < layout.strip; ++feature) {
        matrix.values.push_back(
            load_as(bytes + layout.values, layout.dtype, value_index(layout.strip, slot, feature)));
      }
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  return matrix;
}

}  // namespace sievelet::packing

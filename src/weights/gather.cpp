#include <cmath>

#include "weights/sparse.hpp"

namespace sievelet::weights {
namespace {

/// The element that `wgmma` takes for a feature of the strip and a slot, counted over all steps.
int64_t value_index(int strip, int64_t slot, int64_t feature) {
  const int64_t matrix = feature / gather::features * 32 + slot % gather::slots / 16 * 16 +
                         feature % gather::features / 8 * 2 + slot / 8 % 2;
  return slot / gather::slots * gather::slots * strip + matrix * 64 + feature % 8 * 8 + slot % 8;
}

void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  const Matrix& matrix = projections[0].strips.value();
  auto& own = std::get<GatherLayout>(layout.format);
  std::vector<int64_t> lengths(strip_count(matrix));
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    lengths[strip] = ceil_div(std::ssize(kept_columns(matrix, strip)), gather::slots);
  }
  std::vector<int32_t> order = order_units(own, lengths);
  check_steps(own);
  layout.values = image.extend(own.steps * gather::slots * own.height * 2);

  std::vector<uint32_t> offsets = {0};
  std::vector<int32_t> columns;
  for (int32_t& strip : order) {
    for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
      for (int feature = 0; feature < own.height; ++feature) {
        store_as(&image.bytes[layout.values], layout.type.element,
                 value_index(own.height, std::ssize(columns), feature),
                 matrix.values[kept * own.height + feature]);
      }
      columns.push_back(matrix.indices[kept]);
    }
    offsets.push_back(offsets.back() + static_cast<uint32_t>(lengths[strip]));
    columns.resize(size_t{offsets.back()} * gather::slots, -1);
    strip *= own.height;
  }
  own.indices = image.append(columns);
  own.offsets = image.append(offsets);
  own.order = image.append(order);
}

void unpack(const Layout& layout, const uint8_t* bytes, int64_t rows, Projection& to) {
  const GatherLayout& own = layout.gather();
  const auto* offsets = array_at<const uint32_t>(bytes, own.offsets);
  const auto* columns = array_at<const int32_t>(bytes, own.indices);
  const std::vector<int32_t> places = places_of(own, layout.features, bytes);
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = own.height};
  matrix.values.reserve(own.steps * gather::slots * own.height);
  for (int64_t top = to.first_row; top < to.first_row + rows; top += own.height) {
    const int32_t place = places[top / own.height];
    const int64_t end = int64_t{offsets[place + 1]} * gather::slots;
    for (int64_t slot = int64_t{offsets[place]} * gather::slots; slot < end && columns[slot] >= 0;
         ++slot) {
      matrix.indices.push_back(columns[slot]);
      for (int feature = 0; feature < own.height; ++feature) {
        matrix.values.push_back(load_as(bytes + layout.values, layout.type.element,
                                        value_index(own.height, slot, feature)));
      }
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  to.strips = std::move(matrix);
}

void estimate(Layout& layout, double kept) {
  set_even_steps(std::get<GatherLayout>(layout.format), layout.features,
                 static_cast<int64_t>(std::ceil(kept / gather::slots)));
}

int granule(const Layout& layout) {
  return has_even_steps(layout.gather(), layout.features) ? feature_padding : 0;
}

void slice_strips(Layout& layout, int64_t first) {
  slice_units(std::get<GatherLayout>(layout.format), 1, first, layout.features);
}

void concat_strips(std::span<const Part> parts, Layout& layout, Image& image) {
  auto& own = std::get<GatherLayout>(layout.format);
  UnitJoiner(parts, image).join(layout, own, 1, gather::slots * own.height * 2, gather::slots * 4);
}

}  // namespace

const Format gather_format = {pack, unpack, estimate, granule, slice_strips, concat_strips};

}  // namespace sievelet::weights

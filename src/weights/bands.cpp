// Any pattern becomes whole steps: short strips are padded with slots that read a row of zeros, and
// columns are dealt out so that each run of 8 slots hits as many banks as it can.
#include <algorithm>
#include <cmath>
#include <utility>

#include "weights/sparse.hpp"

namespace sievelet::weights {
namespace {

struct Geometry {
  int element;
  int slots;
  int strip;   ///< its rows within one band
  int strips;  ///< of a band

  explicit Geometry(const Layout& layout)
      : element(layout.type.element_bytes()),
        slots(32 / element),
        strip(std::min(layout.type.vector, bands::features)),
        strips(bands::features / strip) {}

  /// The element of a step that `mma` takes for this feature of the band and this slot.
  [[nodiscard]] int64_t value_index(int64_t step, int feature, int slot) const {
    const int lane = feature % 8 * 4 + slot % 8 / 2;
    const int byte = feature / 16 * 512 + lane * 16 + feature / 8 % 2 * 8;
    return (step * bands::step_bytes + byte) / element + slot / 8 * 2 + slot % 2;
  }

  [[nodiscard]] int64_t row_index(int64_t step, int within, int slot) const {
    return (step * strips + within) * slots + slot;
  }
};

/// One slot's worth of a kept column. An integer less its zero point can outgrow int8; the column
/// then takes further slots, whose values add up to it.
struct Entry {
  int64_t kept;
  int row;  ///< in its tile
  int part;
};

float part_of(float value, int part) {
  for (; part > 0; --part) value -= std::clamp(value, -128.0F, 127.0F);
  return std::clamp(value, -128.0F, 127.0F);
}

class BandPacker {
 public:
  BandPacker(const Matrix& matrix, const Layout& layout)
      : matrix_(matrix), layout_(layout), geometry_(layout), entries_(geometry_.strips) {}

  /// Finds the entries of a band's strips in one tile of K, and returns the steps they take.
  int find(int64_t band, int tile) {
    size_t most = 0;
    skipped_rows_ = band * bands::features % matrix_.vector;
    for (int within = 0; within < geometry_.strips; ++within) {
      entries_[within].clear();
      const int64_t top = band * bands::features + int64_t{within} * geometry_.strip;
      if (top >= matrix_.rows) continue;
      const int64_t strip = top / matrix_.vector;
      const auto columns = kept_columns(matrix_, strip);
      for (auto column = std::lower_bound(columns.begin(), columns.end(), tile * depth_tile);
           column != columns.end() && *column / depth_tile == tile; ++column) {
        const int64_t kept = matrix_.offsets[strip] + (column - columns.begin());
        for (int part = 0; part == 0 || has_part(kept, part); ++part) {
          entries_[within].push_back({kept, *column % depth_tile, part});
        }
      }
      most = std::max(most, entries_[within].size());
    }
    return static_cast<int>(ceil_div(most, geometry_.slots));
  }

  /// Writes what `find` found.
  void write(int64_t first_step, int steps, uint8_t* bytes) {
    const int runs = steps * geometry_.slots / 8;
    for (int within = 0; within < geometry_.strips; ++within) {
      auto& entries = entries_[within];
      std::stable_sort(entries.begin(), entries.end(),
                       [](const Entry& a, const Entry& b) { return a.row % 8 < b.row % 8; });
      for (int run = 0; run < runs; ++run) {
        const int64_t step = first_step + run * 8 / geometry_.slots;
        unsigned banks = 0;
        for (int place = 0; place < 8; ++place) {
          const int slot = run * 8 % geometry_.slots + place;
          const size_t dealt = static_cast<size_t>(place) * runs + run;
          const int row =
              dealt < entries.size() ? entries[dealt].row : depth_tile + __builtin_ctz(~banks);
          banks |= 1U << row % 8;
          bytes[layout_.bands().indices + geometry_.row_index(step, within, slot)] = uint8_t(row);
          if (dealt < entries.size()) write_values(entries[dealt], step, within, slot, bytes);
        }
      }
    }
  }

 private:
  [[nodiscard]] std::span<const float> values_of(int64_t kept) const {
    return std::span(matrix_.values).subspan(kept * matrix_.vector, matrix_.vector);
  }

  [[nodiscard]] bool has_part(int64_t kept, int part) const {
    return layout_.type.has_zero_points &&
           std::ranges::any_of(values_of(kept), [part](float v) { return part_of(v, part) != 0; });
  }

  void write_values(const Entry& entry, int64_t step, int within, int slot, uint8_t* bytes) const {
    int feature = within * geometry_.strip;
    for (const float value : values_of(entry.kept).subspan(skipped_rows_, geometry_.strip)) {
      store_as(bytes + layout_.values, layout_.type.element,
               geometry_.value_index(step, feature++, slot),
               layout_.type.has_zero_points ? part_of(value, entry.part) : value);
    }
  }

  const Matrix& matrix_;
  const Layout& layout_;
  const Geometry geometry_;
  std::vector<std::vector<Entry>> entries_;
  int64_t skipped_rows_ = 0;  ///< of a tall strip, in the bands above this one
};

/// Where an `Entry` was written.
struct Slot {
  int32_t column;
  uint32_t step;
  int number;
};

/// The slots that one strip of the band at `place` fills, by column.
std::vector<Slot> slots_of(const Layout& layout, const uint8_t* bytes, int32_t place, int within) {
  const Geometry geometry(layout);
  const auto* starts = array_at<const uint32_t>(bytes, layout.bands().band_starts);
  std::vector<Slot> slots;
  for (uint32_t at = starts[place]; at < starts[place + 1]; ++at) {
    const auto [distance, tile] = array_at<const bands::Step>(bytes, layout.bands().band_steps)[at];
    const uint32_t step = at + distance;
    for (int number = 0; number < geometry.slots; ++number) {
      const int row = bytes[layout.bands().indices + geometry.row_index(step, within, number)];
      if (row < depth_tile) slots.push_back({int32_t(tile * depth_tile + row), step, number});
    }
  }
  std::ranges::sort(slots, {}, &Slot::column);
  return slots;
}

void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  const Matrix& matrix = projections[0].strips.value();
  auto& own = std::get<BandsLayout>(layout.format);
  BandPacker packer(matrix, layout);
  // Empty bands fill up the last block; they sort behind every real one.
  std::vector<int64_t> lengths(round_up(ceil_div(matrix.rows, bands::features), bands::per_block));
  for (int64_t band = 0; band < std::ssize(lengths); ++band) {
    for (int tile = 0; tile < layout.depth_tiles(); ++tile)
      lengths[band] += packer.find(band, tile);
  }
  std::vector<int32_t> order = order_units(own, lengths);
  // The bands of a tall strip are equally long, and so stay together. A last strip that lacks some
  // goes behind all whole ones, so that each starts at a multiple of its number of bands.
  const int strip_bands = ceil_div(matrix.vector, bands::features);
  const int64_t whole_bands = ceil_div(matrix.rows, bands::features) / strip_bands * strip_bands;
  std::stable_partition(order.begin(), order.end(),
                        [&](int32_t band) { return band < whole_bands; });
  check_steps(own);
  layout.values = image.extend(own.steps * bands::step_bytes);
  own.indices = image.extend(Geometry(layout).row_index(own.steps, 0, 0));

  std::vector<uint32_t> offsets = {0};
  std::vector<uint32_t> starts = {0};
  for (const int32_t band : order) starts.push_back(starts.back() + uint32_t(lengths[band]));
  std::vector<uint32_t> next = starts;
  std::vector<bands::Step> band_steps(own.steps);
  for (size_t group = 0; group < order.size(); group += own.group) {
    for (int tile = 0; tile < layout.depth_tiles(); ++tile) {
      const uint32_t first = offsets.back();
      uint32_t step = first;
      for (size_t place = group; place < group + own.group; ++place) {
        const int steps = packer.find(order[place], tile);
        packer.write(step, steps, image.bytes.data());
        for (int i = 0; i < steps; ++i, ++step, ++next[place]) {
          band_steps[next[place]] = {int32_t(step - next[place]), uint32_t(tile)};
        }
        offsets.push_back(step);
      }
      own.fullest = std::max<int64_t>(own.fullest, step - first);
    }
  }
  const auto differs = [&](uint32_t begin, uint32_t end) { return end - begin != offsets[1]; };
  if (own.steps > 0 && std::ranges::adjacent_find(offsets, differs) == offsets.end()) {
    own.run = static_cast<int>(offsets[1]);
  }
  for (int32_t& band : order) band *= bands::features;
  own.offsets = image.append(offsets);
  own.band_steps = image.append(band_steps);
  own.band_starts = image.append(starts);
  own.order = image.append(order);
}

void unpack(const Layout& layout, const uint8_t* bytes, int64_t rows, Projection& to) {
  const BandsLayout& own = layout.bands();
  const Geometry geometry(layout);
  // Tall strips come back as bands.
  const std::vector<int32_t> places = places_of(own, layout.features, bytes);
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = geometry.strip};
  matrix.values.reserve(own.steps * bands::features * geometry.slots);
  for (int64_t top = to.first_row; top < to.first_row + rows; top += geometry.strip) {
    const auto feature = static_cast<int>(top % bands::features);
    int32_t previous = -1;
    for (const auto [column, step, slot] :
         slots_of(layout, bytes, places[top / bands::features], feature / geometry.strip)) {
      if (std::exchange(previous, column) != column) {
        matrix.indices.push_back(column);
        matrix.values.insert(matrix.values.end(), geometry.strip, -0.0F);  // which adds nothing
      }
      for (int row = feature; float& value : std::span(matrix.values).last(geometry.strip)) {
        value += load_as(bytes + layout.values, layout.type.element,
                         geometry.value_index(step, row++, slot));
      }
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  to.strips = std::move(matrix);
}

void estimate(Layout& layout, double kept) {
  auto& own = std::get<BandsLayout>(layout.format);
  // A tile of K that keeps anything takes a whole step.
  const int64_t tiles = std::max(layout.depth_tiles(), 1);
  const auto steps = std::max(int64_t(std::ceil(kept / Geometry(layout).slots)), tiles);
  set_even_steps(own, layout.features, steps);
  own.fullest = own.group * ceil_div(steps, tiles);
}

int granule(const Layout& layout) {
  return has_even_steps(layout.bands(), layout.features) ? bands::features * bands::per_block : 0;
}

void slice_bands(Layout& layout, int64_t first) {
  auto& own = std::get<BandsLayout>(layout.format);
  slice_units(own, layout.depth_tiles(), first, layout.features);
  own.band_starts += first / bands::features * sizeof(uint32_t);
}

void concat_bands(std::span<const Part> parts, Layout& layout, Image& image) {
  auto& own = std::get<BandsLayout>(layout.format);
  UnitJoiner joiner(parts, image);
  joiner.join(layout, own, layout.depth_tiles(), bands::step_bytes,
              bands::row_bytes(layout.type.element, layout.type.vector));
  own.band_steps = joiner.join_by_step([](const Layout& part) { return part.bands().band_steps; },
                                       sizeof(bands::Step));
  std::vector<uint32_t> starts(layout.features / bands::features + 1);
  for (size_t band = 0; band < starts.size(); ++band) starts[band] = uint32_t(band * own.longest);
  own.band_starts = image.append(starts);
  own.fullest = 0;
  for (const Part& part : parts) own.fullest = std::max(own.fullest, part.layout.bands().fullest);
}

}  // namespace

const Format bands_format = {pack, unpack, estimate, granule, slice_bands, concat_bands};

}  // namespace sievelet::weights

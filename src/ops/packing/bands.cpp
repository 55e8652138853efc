// Any pattern becomes whole steps: short strips are padded with slots that read a row of zeros, and
// columns are dealt out so that each run of 8 slots hits as many banks as it can.
#include <algorithm>
#include <utility>

#include "ops/packing/packing.hpp"

namespace sievelet::packing {
namespace {

struct Geometry {
  int element;
  int slots;
  int strip;
  int strips;

  explicit Geometry(const Layout& layout)
      : element(size_of(layout.dtype)),
        slots(32 / element),
        strip(layout.strip),
        strips(bands::features / layout.strip) {}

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
    for (int within = 0; within < geometry_.strips; ++within) {
      entries_[within].clear();
      const int64_t strip = band * geometry_.strips + within;
      if (strip >= strip_count(matrix_)) continue;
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
          bytes[layout_.indices + geometry_.row_index(step, within, slot)] = uint8_t(row);
          if (dealt < entries.size()) write_values(entries[dealt], step, within, slot, bytes);
        }
      }
    }
  }

 private:
  [[nodiscard]] std::span<const float> values_of(int64_t kept) const {
    return std::span(matrix_.values).subspan(kept * geometry_.strip, geometry_.strip);
  }

  [[nodiscard]] bool has_part(int64_t kept, int part) const {
    return layout_.has_zero_points &&
           std::ranges::any_of(values_of(kept), [part](float v) { return part_of(v, part) != 0; });
  }

  void write_values(const Entry& entry, int64_t step, int within, int slot, uint8_t* bytes) const {
    int feature = within * geometry_.strip;
    for (const float value : values_of(entry.kept)) {
      store_as(bytes + layout_.values, layout_.dtype, geometry_.value_index(step, feature++, slot),
               layout_.has_zero_points ? part_of(value, entry.part) : value);
    }
  }

  const Matrix& matrix_;
  const Layout& layout_;
  const Geometry geometry_;
  std::vector<std::vector<Entry>> entries_;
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
  const auto* starts = array_at<const uint32_t>(bytes, layout.band_starts);
  std::vector<Slot> slots;
  for (uint32_t at = starts[place]; at < starts[place + 1]; ++at) {
    const auto [distance, tile] = array_at<const bands::Step>(bytes, layout.band_steps)[at];
    const uint32_t step = at + distance;
    for (int number = 0; number < geometry.slots; ++number) {
      const int row = bytes[layout.indices + geometry.row_index(step, within, number)];
      if (row < depth_tile) slots.push_back({int32_t(tile * depth_tile + row), step, number});
    }
  }
  std::ranges::sort(slots, {}, &Slot::column);
  return slots;
}

}  // namespace

void pack_bands(const Matrix& matrix, Layout& layout, Image& image) {
  BandPacker packer(matrix, layout);
  // Empty bands fill up the last block; they sort behind every real one.
  std::vector<int64_t> lengths(round_up(ceil_div(matrix.rows, bands::features), bands::per_block));
  for (int64_t band = 0; band < std::ssize(lengths); ++band) {
    for (int tile = 0; tile < layout.depth_tiles(); ++tile)
      lengths[band] += packer.find(band, tile);
    count_steps(layout, lengths[band]);
  }
  layout.values = image.extend(layout.steps * bands::step_bytes);
  layout.indices = image.extend(Geometry(layout).row_index(layout.steps, 0, 0));

  std::vector<int32_t> order = longest_first(lengths);
  std::vector<uint32_t> offsets = {0};
  std::vector<uint32_t> starts = {0};
  for (const int32_t band : order) starts.push_back(starts.back() + uint32_t(lengths[band]));
  std::vector<uint32_t> next = starts;
  std::vector<bands::Step> band_steps(layout.steps);
  for (size_t group = 0; group < order.size(); group += layout.band_group) {
    for (int tile = 0; tile < layout.depth_tiles(); ++tile) {
      const uint32_t first = offsets.back();
      uint32_t step = first;
      for (size_t place = group; place < group + layout.band_group; ++place) {
        const int steps = packer.find(order[place], tile);
        packer.write(step, steps, image.bytes.data());
        for (int i = 0; i < steps; ++i, ++step, ++next[place]) {
          band_steps[next[place]] = {int32_t(step - next[place]), uint32_t(tile)};
        }
        offsets.push_back(step);
      }
      layout.fullest = std::max(layout.fullest, static_cast<int>(step - first));
    }
  }
  const auto differs = [&](uint32_t begin, uint32_t end) { return end - begin != offsets[1]; };
  if (layout.steps > 0 && std::ranges::adjacent_find(offsets, differs) == offsets.end()) {
    layout.run = static_cast<int>(offsets[1]);
  }
  for (int32_t& band : order) band *= bands::features;
  layout.offsets = image.append(offsets);
  layout.band_steps = image.append(band_steps);
  layout.band_starts = image.append(starts);
  layout.order = image.append(order);
}

Matrix read_bands(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows) {
  const Geometry geometry(layout);
  const std::vector<int32_t> places = places_of(layout, bytes, bands::features);
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = layout.strip};
  matrix.values.reserve(layout.steps * bands::features * geometry.slots);
  for (int64_t top = first_row; top < first_row + rows; top += layout.strip) {
    const auto feature = static_cast<int>(top % bands::features);
    int32_t previous = -1;
    for (const auto [column, step, slot] :
         slots_of(layout, bytes, places[top / bands::features], feature / layout.strip)) {
      if (std::exchange(previous, column) != column) {
        matrix.indices.push_back(column);
        matrix.values.insert(matrix.values.end(), layout.strip, -0.0F);  // which adds nothing
      }
      for (int row = feature; float& value : std::span(matrix.values).last(layout.strip)) {
        value +=
            load_as(bytes + layout.values, layout.dtype, geometry.value_index(step, row++, slot));
      }
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  return matrix;
}

}  // namespace sievelet::packing

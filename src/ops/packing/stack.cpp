#include "ops/packing/stack.hpp"

#include <algorithm>

#include "ops/weight.hpp"
#include "plan/tiles.hpp"

namespace sievelet::packing {
namespace {

using Packed = Weight::Packed;

/// An array of a layout, with this many bytes for each row or for each step.
struct Region {
  size_t Layout::*start;
  int64_t bytes;
};

std::vector<Region> regions_by_row(const Layout& layout) {
  if (!is_byte(layout.dtype)) return {};
  std::vector<Region> regions = {
      {&Layout::scales, 4}, {&Layout::zero_points, 4}, {&Layout::sums, 4}};
  if (is_dense(layout.format)) {
    regions.push_back({&Layout::values, int64_t(dense_bytes(layout)) / layout.features});
  }
  return regions;
}

/// A sparse layout's bands or strips.
struct Units {
  int rows;
  int offsets;  ///< for each
  std::vector<Region> by_step;

  explicit Units(const Layout& layout) {
    if (layout.format == Format::gather) {
      rows = layout.strip;
      offsets = 1;
      by_step = {{&Layout::values, int64_t{2} * gather::slots * layout.strip},
                 {&Layout::indices, int64_t{4} * gather::slots}};
    } else {
      rows = bands::features;
      offsets = layout.depth_tiles();
      by_step = {{&Layout::values, bands::step_bytes},
                 {&Layout::indices, bands::row_bytes(layout.dtype, layout.strip)},
                 {&Layout::band_steps, sizeof(bands::Step)}};
    }
  }
};

/// Windows start and end where no format has padding.
int64_t granule_of(const Layout& layout) {
  return layout.format == Format::bands ? bands::features * bands::per_block : feature_padding;
}

/// Sparse formats list the longest strips first, so only equal ones lie in the order of their rows.
bool has_windows(const Packed& weight) {
  const Layout& layout = weight.layout;
  if (weight.has_gate || layout.format == Format::strips || weight.rows == 0) return false;
  if (weight.rows % granule_of(layout) != 0) return false;
  return is_dense(layout.format) ||
         layout.steps == layout.longest * (weight.rows / Units(layout).rows);
}

Packed resized(Packed weight, int64_t rows) {
  Layout& layout = weight.layout;
  weight.rows = layout.features = static_cast<int32_t>(rows);
  if (!is_dense(layout.format)) layout.steps = layout.longest * (rows / Units(layout).rows);
  return weight;
}

Weight weight_of(const Packed& packed) { return Weight(std::make_shared<const Packed>(packed)); }

class Stacker {
 public:
  explicit Stacker(const std::vector<Weight>& weights) : weights_(weights) {
    int64_t rows = 0;
    for (const Weight& weight : weights) rows += weight.packed().rows;
    stack_ = resized(weights.at(0).packed(), rows);
    Layout& layout = stack_.layout;
    for (const Weight& weight : weights) {
      layout.fullest = std::max(layout.fullest, weight.packed().layout.fullest);
    }
    for (const Region& region : regions_by_row(layout)) {
      join(region, layout.features, [](const Layout& part) { return Span{0, part.features}; });
    }
    if (!is_dense(layout.format)) join_steps(Units(layout));
  }

  Weight finish(const Allocate& allocate) { return upload(stack_, std::move(image_), allocate); }

 private:
  struct Span {
    int64_t first;
    int64_t count;
  };

  /// Joins a span of each weight's region, `total` items in all.
  template <class SpanOf>
  void join(const Region& region, int64_t total, SpanOf span_of) {
    size_t at = stack_.layout.*region.start = image_.extend(total * region.bytes);
    for (const Weight& weight : weights_) {
      const Packed& part = weight.packed();
      const auto [first, count] = span_of(part.layout);
      copy_bytes(stack_.device, image_.bytes.data() + at,
                 part.data + part.layout.*region.start + first * region.bytes,
                 count * region.bytes);
      at += count * region.bytes;
    }
  }

  void join_steps(const Units& units) {
    std::vector<uint32_t> offsets = {0};
    for (const Weight& weight : weights_) {
      const Packed& part = weight.packed();
      std::vector<uint32_t> own(size_t(part.rows / units.rows) * units.offsets + 1);
      copy_bytes(stack_.device, own.data(), part.data + part.layout.offsets,
                 own.size() * sizeof(uint32_t));
      const uint32_t shift = offsets.back() - own[0];
      for (size_t i = 1; i < own.size(); ++i) offsets.push_back(own[i] + shift);
    }
    for (const Region& region : units.by_step) {
      join(region, stack_.layout.steps, [](const Layout& part) {
        return Span{part.first_step, part.steps};
      });
    }
    std::vector<int32_t> order;
    for (int32_t row = 0; row < stack_.rows; row += units.rows) order.push_back(row);
    std::vector<uint32_t> starts;
    for (size_t i = 0; i <= order.size(); ++i)
      starts.push_back(uint32_t(i * stack_.layout.longest));
    stack_.layout.first_step = 0;
    stack_.layout.band_starts = image_.append(starts);
    stack_.layout.offsets = image_.append(offsets);
    stack_.layout.order = image_.append(order);
  }

  const std::vector<Weight>& weights_;
  Packed stack_;
  Image image_;
};

}  // namespace

std::optional<Weight> window(const Weight& weight, int64_t first, int64_t rows, bool gated) {
  const Layout& given = weight.packed().layout;
  const int64_t granule = granule_of(given);
  if (!has_windows(weight.packed()) || first % granule != 0 ||
      rows % (gated ? 2 * granule : granule) != 0 || (gated && !is_dense(given.format))) {
    return std::nullopt;
  }
  Packed part = resized(weight.packed(), rows);
  for (const auto& [start, bytes] : regions_by_row(given)) part.layout.*start += first * bytes;
  if (!is_dense(given.format)) {
    const Units units(given);
    part.layout.offsets += first / units.rows * units.offsets * sizeof(uint32_t);
    part.layout.band_starts += first / units.rows * sizeof(uint32_t);
    part.layout.first_step += static_cast<uint32_t>(first / units.rows * given.longest);
  }
  part.has_gate = gated;
  if (gated) part.rows /= 2;
  return weight_of(part);
}

std::optional<Weight> stack_kind(const Weight& weight) {
  if (!has_windows(weight.packed())) return std::nullopt;
  Packed kind = resized(weight.packed(), 0);
  for (size_t Layout::*start : {&Layout::values, &Layout::indices, &Layout::offsets, &Layout::order,
                                &Layout::band_steps, &Layout::band_starts, &Layout::scales,
                                &Layout::zero_points, &Layout::sums, &Layout::bytes}) {
    kind.layout.*start = 0;
  }
  kind.layout.first_step = kind.layout.fullest = 0;
  return weight_of(kind);
}

Weight stack(const std::vector<Weight>& weights, const Allocate& allocate) {
  return Stacker(weights).finish(allocate);
}

}  // namespace sievelet::packing

#include <algorithm>
#include <numeric>

#include "core/errors.hpp"
#include "ops/packing/packing.hpp"

namespace sievelet::packing {

std::vector<int32_t> longest_first(const std::vector<int64_t>& lengths) {
  std::vector<int32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return lengths[a] > lengths[b]; });
  return order;
}

void count_steps(Layout& layout, int64_t steps) {
  layout.steps += steps;
  layout.longest = std::max(layout.longest, steps);
  if (layout.format != Format::strips && layout.steps > INT32_MAX) {
    fail("weight packs to more than 2^31 steps, which is the limit");
  }
}

void pack_strips(const Matrix& matrix, std::span<const int32_t> zero_points, Layout& layout,
                 Image& image) {
  layout.offsets = image.append(matrix.offsets);
  layout.indices =
      layout.short_indices()
          ? image.append(std::vector<uint16_t>(matrix.indices.begin(), matrix.indices.end()))
          : image.append(matrix.indices);
  layout.values = image.extend(matrix.values.size() * size_of(layout.dtype));
  uint8_t* values = image.bytes.data() + layout.values;
  std::vector<int64_t> lengths;
  for (int64_t strip = 0, height = matrix.vector; strip < strip_count(matrix); ++strip) {
    lengths.push_back(std::ssize(kept_columns(matrix, strip)));
    count_steps(layout, lengths.back());
    for (int64_t at = matrix.offsets[strip] * height; at < matrix.offsets[strip + 1] * height;
         ++at) {
      const float value = matrix.values[at];
      const int64_t row = strip * height + (at & (height - 1));
      store_as(values, layout.dtype, at,
               zero_points.empty() ? value : value + static_cast<float>(zero_points[row]));
    }
  }
  layout.order = image.append(longest_first(lengths));
}

void unpack_strips(const Layout& layout, const uint8_t* bytes, float* dense) {
  const auto* offsets = array_at<const int64_t>(bytes, layout.offsets);
  for (int64_t row = 0; row < layout.features; ++row) {
    const int32_t zero =
        layout.has_zero_points ? array_at<const int32_t>(bytes, layout.zero_points)[row] : 0;
    for (int64_t kept = offsets[row / layout.strip]; kept < offsets[row / layout.strip + 1];
         ++kept) {
      const int64_t column = layout.short_indices()
                                 ? array_at<const uint16_t>(bytes, layout.indices)[kept]
                                 : array_at<const int32_t>(bytes, layout.indices)[kept];
      dense[row * layout.depth + column] =
          load_as(bytes + layout.values, layout.dtype, kept * layout.strip + row % layout.strip) -
          static_cast<float>(zero);
    }
  }
}

}  // namespace sievelet::packing

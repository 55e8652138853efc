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

Matrix read_strips(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows) {
  const auto* offsets = array_at<const int64_t>(bytes, layout.offsets);
  const auto* zero_points = array_at<const int32_t>(bytes, layout.zero_points);
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = layout.strip};
  for (int64_t top = first_row; top < first_row + rows; top += layout.strip) {
    for (int64_t kept = offsets[top / layout.strip]; kept < offsets[top / layout.strip + 1];
         ++kept) {
      matrix.indices.push_back(layout.short_indices()
                                   ? array_at<const uint16_t>(bytes, layout.indices)[kept]
                                   : array_at<const int32_t>(bytes, layout.indices)[kept]);
      for (int row = 0; row < layout.strip; ++row) {
        matrix.values.push_back(
            load_as(bytes + layout.values, layout.dtype, kept * layout.strip + row) -
            static_cast<float>(layout.has_zero_points ? zero_points[top + row] : 0));
      }
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  return matrix;
}

void unpack_strips(const Layout& layout, const uint8_t* bytes, float* dense) {
  write_entries(read_strips(layout, bytes, 0, layout.features), dense);
}

}  // namespace sievelet::packing

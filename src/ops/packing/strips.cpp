#include "ops/packing/packing.hpp"

namespace sievelet::packing {
namespace {

/// Adds `sign` times its row's zero point to each value. There is one for each row of whole strips.
void shift_values(Matrix& matrix, const int32_t* zero_points, int sign) {
  float* value = matrix.values.data();
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip, zero_points += matrix.vector) {
    for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
      for (int row = 0; row < matrix.vector; ++row) {
        *value++ += static_cast<float>(sign * zero_points[row]);
      }
    }
  }
}

}  // namespace

void pack_strips(Matrix matrix, std::span<const int32_t> zero_points, Layout& layout,
                 Image& image) {
  layout.offsets = image.append(matrix.offsets);
  layout.indices =
      layout.short_indices()
          ? image.append(std::vector<uint16_t>(matrix.indices.begin(), matrix.indices.end()))
          : image.append(matrix.indices);
  if (layout.has_zero_points) shift_values(matrix, zero_points.data(), 1);
  layout.values = image.extend(matrix.values.size() * size_of(layout.dtype));
  write_numbers(matrix.values, layout.dtype, image.bytes.data() + layout.values);
  std::vector<int64_t> lengths;
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    lengths.push_back(std::ssize(kept_columns(matrix, strip)));
    count_steps(layout, lengths.back());
  }
  layout.order = image.append(longest_first(lengths));
}

Matrix read_strips(const Layout& layout, const uint8_t* bytes, int64_t first_row, int64_t rows) {
  const std::span offsets(array_at<const int64_t>(bytes, layout.offsets) + first_row / layout.strip,
                          ceil_div(rows, layout.strip) + 1);
  const int64_t first = offsets.front();
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = layout.strip};
  for (const int64_t offset : offsets.subspan(1)) matrix.offsets.push_back(offset - first);
  const auto read_indices = [&](const auto* all) {
    matrix.indices.assign(all + first, all + offsets.back());
  };
  layout.short_indices() ? read_indices(array_at<const uint16_t>(bytes, layout.indices))
                         : read_indices(array_at<const int32_t>(bytes, layout.indices));
  matrix.values.resize(matrix.indices.size() * layout.strip);
  read_numbers<float>(bytes + layout.values + first * layout.strip * size_of(layout.dtype),
                      layout.dtype, matrix.values);
  if (layout.has_zero_points) {
    shift_values(matrix, array_at<const int32_t>(bytes, layout.zero_points) + first_row, -1);
  }
  return matrix;
}

}  // namespace sievelet::packing

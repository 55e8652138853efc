#include <cmath>

#include "weights/sparse.hpp"

namespace sievelet::weights {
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

void pack(std::span<Projection> projections, Layout& layout, Image& image) {
  Matrix& matrix = projections[0].strips.value();
  auto& strips = std::get<StripsLayout>(layout.format);
  strips.offsets = image.append(matrix.offsets);
  strips.indices =
      layout.short_indices()
          ? image.append(std::vector<uint16_t>(matrix.indices.begin(), matrix.indices.end()))
          : image.append(matrix.indices);
  if (layout.type.has_zero_points) {
    shift_values(matrix, array_at<int32_t>(image.bytes.data(), layout.quantization.zero_points), 1);
  }
  layout.values = image.extend(matrix.values.size() * layout.type.element_bytes());
  write_numbers(matrix.values, layout.type.element, image.bytes.data() + layout.values);
  std::vector<int64_t> lengths(strip_count(matrix));
  for (int64_t strip = 0; strip < std::ssize(lengths); ++strip) {
    lengths[strip] = std::ssize(kept_columns(matrix, strip));
  }
  strips.order = image.append(order_units(strips, lengths));
}

void unpack(const Layout& layout, const uint8_t* bytes, int64_t rows, Projection& to) {
  const StripsLayout& strips = layout.strips();
  const int height = strips.height;
  const std::span offsets(array_at<const int64_t>(bytes, strips.offsets) + to.first_row / height,
                          ceil_div(rows, height) + 1);
  const int64_t first = offsets.front();
  Matrix matrix{.rows = rows, .columns = layout.depth, .vector = height};
  for (const int64_t offset : offsets.subspan(1)) matrix.offsets.push_back(offset - first);
  const auto read_indices = [&](const auto* all) {
    matrix.indices.assign(all + first, all + offsets.back());
  };
  layout.short_indices() ? read_indices(array_at<const uint16_t>(bytes, strips.indices))
                         : read_indices(array_at<const int32_t>(bytes, strips.indices));
  matrix.values.resize(matrix.indices.size() * height);
  read_numbers<float>(bytes + layout.values + first * height * layout.type.element_bytes(),
                      layout.type.element, matrix.values);
  if (layout.type.has_zero_points) {
    const auto* zero_points = array_at<const int32_t>(bytes, layout.quantization.zero_points);
    shift_values(matrix, zero_points + to.first_row, -1);
  }
  to.strips = std::move(matrix);
}

void estimate(Layout& layout, double kept) {
  set_even_steps(std::get<StripsLayout>(layout.format), layout.features,
                 static_cast<int64_t>(std::ceil(kept)));
}

}  // namespace

const Format strips_format = {pack, unpack, estimate};

}  // namespace sievelet::weights

#include "matrix/strips.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>

#include "core/checks.hpp"

namespace sievelet {
namespace {

Matrix merged(const Matrix& matrix, int vector) {
  Matrix tall = paired_columns(matrix);
  while (tall.vector < vector) tall = paired_columns(tall);
  tall.values.resize(tall.indices.size() * vector);
  const int parts = vector / matrix.vector;
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    int64_t to = tall.offsets[strip / parts];
    for (int64_t from = matrix.offsets[strip]; from < matrix.offsets[strip + 1]; ++from) {
      while (tall.indices[to] != matrix.indices[from]) ++to;
      std::copy_n(&matrix.values[from * matrix.vector], matrix.vector,
                  &tall.values[to * vector + strip % parts * matrix.vector]);
    }
  }
  return tall;
}

Matrix split(const Matrix& matrix, int vector) {
  Matrix low{.rows = matrix.rows, .columns = matrix.columns, .vector = vector};
  low.values.reserve(matrix.values.size());
  for (int64_t row = 0; row < matrix.rows; row += vector) {
    const int64_t strip = row / matrix.vector;
    for (int64_t from = matrix.offsets[strip]; from < matrix.offsets[strip + 1]; ++from) {
      const float* values = &matrix.values[from * matrix.vector + row % matrix.vector];
      low.indices.push_back(matrix.indices[from]);
      low.values.insert(low.values.end(), values, values + vector);
    }
    low.offsets.push_back(std::ssize(low.indices));
  }
  return low;
}

}  // namespace

int64_t Matrix::nnz() const {
  if (rows == 0) return 0;
  const int64_t missing_rows = strip_count(*this) * vector - rows;
  return std::ssize(indices) * vector -
         missing_rows * std::ssize(kept_columns(*this, strip_count(*this) - 1));
}

Array Matrix::to_dense() const {
  check_matrix(*this);
  Array dense(DType::float32, {rows, columns});
  spell_out(*this, {}, dense);
  return dense;
}

void spell_out(const Matrix& matrix, std::span<const int32_t> zero_points, const Array& dense) {
  if (dense.shape.elements() == 0) return;
  const auto& [rows, columns, vector, offsets, indices, values] = matrix;
  std::vector<float> numbers(columns);
  for (int64_t row = 0; row < rows; ++row) {
    const auto zero_point = static_cast<float>(zero_points.empty() ? 0 : zero_points[row]);
    std::ranges::fill(numbers, zero_point);
    for (int64_t kept = offsets[row / vector]; kept < offsets[row / vector + 1]; ++kept) {
      const float value = values[kept * vector + row % vector];
      numbers[indices[kept]] = zero_point == 0 ? value : value + zero_point;  // which keeps -0
    }
    write_numbers(numbers, dense.dtype, &dense.bytes()[row * columns * size_of(dense.dtype)]);
  }
}

void check_matrix(const Matrix& matrix, std::string_view offsets_name,
                  std::string_view indices_name) {
  check_vector(matrix.vector);
  if (std::min(matrix.rows, matrix.columns) < 0 ||
      std::max(matrix.rows, matrix.columns) > max_extent) {
    fail("matrix is ", matrix.rows, " by ", matrix.columns, "; expected 0 to ", max_extent);
  }
  const auto& offsets = matrix.offsets;
  if (strip_count(matrix) != ceil_div(matrix.rows, matrix.vector) || offsets.front() != 0 ||
      offsets.back() != std::ssize(matrix.indices) ||
      !std::is_sorted(offsets.begin(), offsets.end())) {
    fail(offsets_name, " has ", offsets.size(), " entries; expected ",
         ceil_div(matrix.rows, matrix.vector) + 1, ", rising from 0 to ", matrix.indices.size());
  }
  if (matrix.values.size() != matrix.indices.size() * matrix.vector) {
    fail("matrix.values has ", matrix.values.size(), " entries; expected ",
         matrix.indices.size() * matrix.vector);
  }
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    const auto kept = kept_columns(matrix, strip);
    if (!kept.empty() && (kept.front() < 0 || kept.back() >= matrix.columns ||
                          std::ranges::adjacent_find(kept, std::greater_equal()) != kept.end())) {
      fail(indices_name, " of strip ", strip, " do not rise within 0 to ", matrix.columns - 1);
    }
  }
}

Matrix matrix_of(const std::string& name, formats::Entries entries) {
  using formats::Entry;
  auto& list = entries.entries;
  const auto before = [](const Entry& a, const Entry& b) {
    return std::tie(a.row, a.column) < std::tie(b.row, b.column);
  };
  std::stable_sort(list.begin(), list.end(), before);
  Matrix matrix{.rows = entries.rows, .columns = entries.columns};
  matrix.offsets.assign(entries.rows + 1, 0);
  for (size_t next = 0; next < list.size();) {
    Entry entry = list[next];
    for (++next; next < list.size() && !before(entry, list[next]); ++next) {
      if (!entries.is_pattern) entry.value += list[next].value;
    }
    const auto value = static_cast<float>(entry.value);
    if (std::isinf(value) && std::isfinite(entry.value)) {
      fail(name, ": row ", entry.row + 1, ", column ", entry.column + 1, " is ", entry.value,
           "; expected a value that float32 can hold");
    }
    ++matrix.offsets[entry.row + 1];
    matrix.indices.push_back(entry.column);
    matrix.values.push_back(value);
  }
  for (int64_t row = 0; row < matrix.rows; ++row) matrix.offsets[row + 1] += matrix.offsets[row];
  return matrix;
}

Matrix strips_of(const HostArray& array, int vector, std::span<const int32_t> zero_points,
                 bool keep_all) {
  Matrix matrix{.rows = array.shape[0], .columns = array.shape[1], .vector = vector};
  if (matrix.rows == 0) return matrix;
  std::vector<float> numbers(matrix.columns);
  std::vector<uint8_t> marks(matrix.columns);
  for (int64_t first = 0; first < matrix.rows; first += vector) {
    std::ranges::fill(marks, keep_all);
    for (int64_t row = first; row < std::min(first + vector, matrix.rows) && !keep_all; ++row) {
      read_row(array, zero_points, row, numbers);
      std::ranges::transform(marks, numbers, marks.begin(),
                             [](uint8_t mark, float number) { return mark | (number != 0); });
    }
    for (int32_t column = 0; column < matrix.columns; ++column) {
      if (marks[column] != 0) matrix.indices.push_back(column);
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  // Reading the rows again costs less than moving the values as they grow.
  matrix.values.resize(matrix.indices.size() * vector);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    read_row(array, zero_points, row, numbers);
    int64_t at = matrix.offsets[row / vector] * vector + row % vector;
    for (const int32_t column : kept_columns(matrix, row / vector)) {
      matrix.values[at] = numbers[column];
      at += vector;
    }
  }
  return matrix;
}

Matrix paired_columns(const Matrix& matrix) {
  Matrix taller{.rows = matrix.rows, .columns = matrix.columns, .vector = 2 * matrix.vector};
  taller.indices.reserve(matrix.indices.size());
  for (int64_t strip = 0; strip < strip_count(matrix); strip += 2) {
    const auto upper = kept_columns(matrix, strip);
    const auto lower = kept_columns(matrix, std::min(strip + 1, strip_count(matrix) - 1));
    std::set_union(upper.begin(), upper.end(), lower.begin(), lower.end(),
                   std::back_inserter(taller.indices));
    taller.offsets.push_back(std::ssize(taller.indices));
  }
  return taller;
}

Matrix regrouped(Matrix matrix, int vector) {
  if (vector == matrix.vector) return matrix;
  return vector > matrix.vector ? merged(matrix, vector) : split(matrix, vector);
}

Matrix stacked(Matrix top, int64_t first_row, const Matrix& bottom) {
  const int64_t shift = std::ssize(top.indices);
  top.offsets.resize(first_row / top.vector, shift);
  for (const int64_t offset : bottom.offsets) top.offsets.push_back(shift + offset);
  top.indices.insert(top.indices.end(), bottom.indices.begin(), bottom.indices.end());
  top.values.insert(top.values.end(), bottom.values.begin(), bottom.values.end());
  top.rows = first_row + bottom.rows;
  return top;
}

void drop_zero_vectors(Matrix& matrix) {
  Matrix rest{.rows = matrix.rows, .columns = matrix.columns, .vector = matrix.vector};
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
      const auto values = std::span(matrix.values).subspan(kept * matrix.vector, matrix.vector);
      if (std::ranges::all_of(values, [](float value) { return value == 0; })) continue;
      rest.indices.push_back(matrix.indices[kept]);
      rest.values.insert(rest.values.end(), values.begin(), values.end());
    }
    rest.offsets.push_back(std::ssize(rest.indices));
  }
  matrix = std::move(rest);
}

}  // namespace sievelet

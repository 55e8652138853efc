#include "matrix/pattern.hpp"

#include <algorithm>
#include <bit>

namespace sievelet {
namespace {

int level_of(int vector) { return std::countr_zero(static_cast<unsigned>(vector)); }

/// Moves a strip's marks into those of the taller one that it is part of, and counts them.
int32_t pass_on(std::span<uint8_t> marks, uint8_t* __restrict taller) {
  int32_t count = 0;
  for (uint8_t& mark : marks) count += mark, *taller++ |= mark, mark = 0;
  return count;
}

}  // namespace

Census::Census(const Matrix& matrix)
    : lowest_(matrix.vector), cells_(matrix.rows * matrix.columns) {
  entries_[level_of(lowest_)] = matrix.nnz();
  Matrix taller;
  for (const Matrix* last = &matrix; last->vector < tallest; last = &taller) {
    taller = paired_columns(*last);
    entries_[level_of(taller.vector)] = taller.nnz();
  }
}

Census::Census(const HostArray& matrix, std::span<const int32_t> zero_points)
    : lowest_(1), cells_(matrix.shape.elements()) {
  if (cells_ == 0) return;
  const int64_t rows = matrix.shape[0];
  const size_t columns = matrix.shape[1];
  std::vector<float> numbers(columns);
  // For each height, a mark on each column that the current strip keeps so far.
  std::vector<uint8_t> marks((levels + 1) * columns);
  for (int64_t row = 0; row < rows; ++row) {
    read_row(matrix, zero_points, row, numbers);
    std::ranges::transform(numbers, marks.begin(), [](float number) { return number != 0; });
    for (int level = 0; level < levels; ++level) {
      const int64_t height = row % (1 << level) + 1;
      if (height < 1 << level && row + 1 < rows) break;
      const std::span<uint8_t> own = std::span(marks).subspan(level * columns, columns);
      entries_[level] += height * pass_on(own, own.data() + columns);
    }
  }
}

int64_t Census::entries(int vector) const { return entries_[level_of(vector)]; }

StripPattern Census::pattern() const {
  // Quantizing zeroes some entries of kept vectors by chance. The lowest strips absorb those;
  // after that, a true pattern costs nothing more as its strips grow.
  constexpr double chance_zeros = 1.3;
  constexpr double slack = 1.05;
  const auto density = [&](int vector) {
    return static_cast<double>(entries(vector)) / static_cast<double>(std::max<int64_t>(1, cells_));
  };
  int best = lowest_;
  for (int vector = 2 * lowest_; vector <= tallest; vector *= 2) {
    if (density(vector) > density(lowest_) * chance_zeros) break;
    if (density(vector) <= density(vector / 2) * slack) best = vector;
  }
  return {best, density(best)};
}

}  // namespace sievelet

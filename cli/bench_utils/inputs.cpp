#include "bench_utils/inputs.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/numbers.hpp"

namespace sievelet::bench_utils {

Array Inputs::array(DType dtype, const Shape& shape) {
  Array values(dtype, shape);
  const float reach = is_byte(dtype) ? 127 : 1;
  for (int64_t i = 0, end = shape.elements(); i < end; ++i) {
    store_as(values.data, dtype, i, uniform(-reach, reach));
  }
  return values;
}

Matrix Inputs::pattern(int64_t rows, int64_t columns, int vector, double density) {
  Matrix matrix{.rows = rows, .columns = columns, .vector = vector};
  std::vector<int32_t> all(columns);
  std::iota(all.begin(), all.end(), 0);
  const int64_t kept = std::llround(density * static_cast<double>(columns));
  for (int64_t row = 0; row < rows; row += vector) {
    std::sample(all.begin(), all.end(), std::back_inserter(matrix.indices), kept, random_);
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  matrix.values.resize(matrix.indices.size() * vector);
  randomize(matrix);
  return matrix;
}

Matrix Inputs::two_four(int64_t rows, int64_t columns) {
  Matrix matrix{.rows = rows, .columns = columns, .vector = 1};
  std::vector<int32_t> all(columns);
  std::iota(all.begin(), all.end(), 0);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < columns; first += 4) {
      std::sample(all.begin() + first, all.begin() + std::min(first + 4, columns),
                  std::back_inserter(matrix.indices), 2, random_);
    }
    matrix.offsets.push_back(std::ssize(matrix.indices));
  }
  matrix.values.resize(matrix.indices.size());
  randomize(matrix);
  return matrix;
}

void Inputs::randomize(Matrix& matrix) {
  for (float& value : matrix.values) value = from_float16(to_float16(uniform(-1, 1)));
}

Array Inputs::boxes(int64_t count) {
  Array rows(DType::float32, {count, 5});
  std::array<float, 4> object{};
  for (int64_t row = 0; row < count; ++row) {
    if (row % 100 == 0) {
      object = {uniform(0, 1333), uniform(0, 800), uniform(20, 240), uniform(20, 240)};
    }
    const auto box = rows.as<float>().subspan(5 * row, 5);
    for (int axis = 0; axis < 2; ++axis) {
      box[axis] = object[axis] + object[axis + 2] * uniform(-0.25F, 0.25F);
      box[axis + 2] = box[axis] + object[axis + 2] * uniform(0.7F, 1.4F);
    }
    box[4] = uniform(0, 1);
  }
  return rows;
}

}  // namespace sievelet::bench_utils

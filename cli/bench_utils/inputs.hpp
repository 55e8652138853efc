// Random inputs for the commands that time things.
#pragma once

#include <random>

#include "sievelet/sievelet.hpp"

namespace sievelet::bench_utils {

class Inputs {
 public:
  explicit Inputs(unsigned seed = 1) : random_(seed) {}

  /// On the host. Floats lie between -1 and 1.
  Array array(DType dtype, const Shape& shape);

  /// Strips that each keep random columns, with values that float16 holds exactly.
  Matrix pattern(std::int64_t rows, std::int64_t columns, int vector, double density);
  /// The same, with two random entries in every four of a row.
  Matrix two_four(std::int64_t rows, std::int64_t columns);
  void randomize(Matrix& matrix);

  /// `[count, 5]` on the host: corners that crowd round a few objects, then a score.
  Array boxes(std::int64_t count);

 private:
  float uniform(float low, float high) {
    return std::uniform_real_distribution(low, high)(random_);
  }

  std::mt19937 random_;
};

}  // namespace sievelet::bench_utils

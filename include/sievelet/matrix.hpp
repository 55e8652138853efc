#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "sievelet/array.hpp"

namespace sievelet {

/// A sparse float32 matrix on the host, cut into strips of `vector` rows that each keep their own
/// columns. With `vector` 1 this is CSR.
struct Matrix {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int vector = 1;
  std::vector<std::int64_t> offsets = {0};  ///< where each strip starts in `indices`, then the end
  std::vector<std::int32_t> indices = {};   ///< the kept columns, rising within a strip
  std::vector<float> values = {};           ///< `vector` values for each kept column

  /// The number of stored entries.
  [[nodiscard]] std::int64_t nnz() const;
  [[nodiscard]] Array to_dense() const;
};

/// Reads a `.smtx`, `.mtx` or `.npy` file. A pattern reads as ones; each entry is repeated down
/// `vector` rows.
Matrix read_matrix(const std::filesystem::path& path, int vector = 1);

}  // namespace sievelet

// Building and rearranging the logical column-vector matrix. Its float32 values hold every float16
// and bfloat16 exactly, and integers less their zero point, so one form serves all weights.
#pragma once

#include <span>

#include "core/numbers.hpp"
#include "formats/sparse_text.hpp"
#include "matrix/rows.hpp"
#include "sievelet/matrix.hpp"

namespace sievelet {

inline int64_t strip_count(const Matrix& matrix) { return std::ssize(matrix.offsets) - 1; }

/// The columns that one strip keeps.
inline std::span<const int32_t> kept_columns(const Matrix& matrix, int64_t strip) {
  return std::span(matrix.indices)
      .subspan(matrix.offsets[strip], matrix.offsets[strip + 1] - matrix.offsets[strip]);
}

/// That a matrix from outside the library is consistent.
void check_matrix(const Matrix& matrix, std::string_view offsets_name = "matrix.offsets",
                  std::string_view indices_name = "matrix.indices");

/// Writes every cell of `dense`, a host array of the matrix's shape, with any zero points added.
void spell_out(const Matrix& matrix, std::span<const int32_t> zero_points, const Array& dense);

/// `name` is the source's, for messages.
Matrix matrix_of(const std::string& name, formats::Entries entries);

/// The strips of an `[N, K]` array, less a zero point for each row if there are any. They keep the
/// columns with a nonzero, or all of them.
Matrix strips_of(const HostArray& array, int vector, std::span<const int32_t> zero_points = {},
                 bool keep_all = false);

/// The columns of `matrix` without its values, in strips twice as tall.
Matrix paired_columns(const Matrix& matrix);

/// The same values in strips of another height. Taller ones keep the union of their columns.
Matrix regrouped(Matrix matrix, int vector);

/// `top`, empty rows up to `first_row`, which starts a strip, then `bottom`.
Matrix stacked(Matrix top, int64_t first_row, const Matrix& bottom);

void drop_zero_vectors(Matrix& matrix);

}  // namespace sievelet

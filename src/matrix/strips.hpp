// Building and rearranging the logical column-vector matrix. Its float32 values hold every float16
// and bfloat16 exactly, and integers less their zero point, so one form serves all weights.
#pragma once

#include <span>

#include "core/numbers.hpp"
#include "formats/sparse_text.hpp"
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

/// Writes the stored entries into a row-major array, and leaves its other cells.
void write_entries(const Matrix& matrix, float* dense);

/// `name` is the source's, for messages.
Matrix matrix_of(const std::string& name, formats::Entries entries);

/// A host `[N, K]` array as float32, less a zero point for each row if there are any.
Array as_floats(const View& array, std::span<const int32_t> zero_points = {});

/// The strips of a row-major float32 array: the columns with a nonzero, or all of them.
Matrix strips_of(const Array& floats, int vector, bool keep_all = false);

/// The same values in strips of another height. Taller ones keep the union of their columns.
Matrix regrouped(Matrix matrix, int vector);

/// `top`, empty rows up to `first_row`, which starts a strip, then `bottom`.
Matrix stacked(Matrix top, int64_t first_row, const Matrix& bottom);

/// The tallest strips that the zeros allow without keeping much more than the nonzeros.
struct Pattern {
  int vector;
  double density;
};
Pattern detect_pattern(const Matrix& matrix);

}  // namespace sievelet

#include <algorithm>

#include "core/checks.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "formats/quoting.hpp"
#include "matrix/strips.hpp"

namespace sievelet {
namespace {

formats::Entries nonzeros_of(const std::string& name, const Array& array) {
  if (array.shape.rank() != 2 ||
      std::max(array.shape[0], array.shape[1]) > formats::max_file_extent) {
    fail(name, ": has shape ", array.shape, "; expected [rows, columns], each at most ",
         formats::max_file_extent);
  }
  formats::Entries matrix{.rows = array.shape[0], .columns = array.shape[1], .entries = {}};
  for (int32_t row = 0; row < matrix.rows; ++row) {
    for (int32_t column = 0; column < matrix.columns; ++column) {
      const auto value = load_as<double>(array.data, array.dtype, row * matrix.columns + column);
      if (value != 0) matrix.entries.push_back({row, column, value});
    }
  }
  return matrix;
}

formats::Entries read_entries(const std::filesystem::path& path) {
  const std::string name = path.string();
  const std::string extension = formats::extension_of(path);
  if (extension == ".smtx") return formats::parse_smtx(name, formats::read_file(path));
  if (extension == ".mtx") return formats::parse_mtx(name, formats::read_file(path));
  if (extension == ".npy") return nonzeros_of(name, formats::read_npy(path));
  fail(name, ": has extension ", in_quotes(extension), "; expected .smtx, .mtx or .npy");
}

}  // namespace

Matrix read_matrix(const std::filesystem::path& path, int vector) {
  check_vector(vector);
  Matrix matrix = matrix_of(path.string(), read_entries(path));
  if (matrix.rows * vector > max_extent) {
    fail(path.string(), ": has ", matrix.rows, " rows; in vectors of ", vector, " the limit is ",
         max_extent / vector);
  }
  std::vector<float> widened;
  widened.reserve(matrix.values.size() * vector);
  for (const float value : matrix.values) widened.insert(widened.end(), vector, value);
  matrix.values = std::move(widened);
  matrix.rows *= vector;
  matrix.vector = vector;
  return matrix;
}

}  // namespace sievelet

#include "formats/sparse_text.hpp"
#include "formats/text.hpp"

namespace sievelet::formats {

Entries parse_smtx(const std::string& name, std::string_view bytes) {
  TextReader text(name, bytes, "%#");
  Entries matrix;
  matrix.is_pattern = true;
  text.skip_titles();
  matrix.rows = text.integer("the row count", 0, max_file_extent);
  matrix.columns = text.integer("the column count", 0, max_file_extent);
  const int64_t count = text.integer("the entry count", 0, max_file_extent * max_file_extent);
  text.expect_room_for(matrix.rows + 1 + count);

  matrix.entries.reserve(count);
  text.integer("the first row offset", 0, 0);
  for (int32_t row = 0; row < matrix.rows; ++row) {
    const int64_t end = text.integer("a row offset", std::ssize(matrix.entries), count);
    matrix.entries.resize(end, {row, 0, 1});
  }
  if (std::ssize(matrix.entries) != count) {
    text.refuse("the row offsets end at ", matrix.entries.size(), "; expected ", count);
  }
  for (Entry& entry : matrix.entries) {
    entry.column = static_cast<int32_t>(text.integer("a column index", 0, matrix.columns - 1));
  }
  if (!text.at_end()) text.refuse("more column indices follow; expected ", count);
  return matrix;
}

}  // namespace sievelet::formats

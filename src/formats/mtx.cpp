#include <algorithm>

#include "formats/quoting.hpp"
#include "formats/sparse_text.hpp"
#include "formats/text.hpp"

namespace sievelet::formats {
namespace {

struct Banner {
  bool is_array = false;
  bool is_pattern = false;
  int mirror = 0;  ///< what an entry is multiplied by across the diagonal; 0 for no symmetry
};

/// Moves past comments and titles, but not past numbers.
void find_banner(TextReader& text) {
  while (text.next_line(true)) {
    const std::string line = lower_case(text.rest_of_line());
    if (line.find("%matrixmarket") != std::string::npos) return;
    const bool has_words = line.find_first_not_of("0123456789+-.e,; \t") != std::string::npos;
    if (!has_words && std::ranges::any_of(line, is_digit)) break;
  }
  text.refuse("there is no banner; expected a first line such as ",
              "\"%%MatrixMarket matrix coordinate real general\"");
}

Banner read_banner(TextReader& text) {
  const auto one_of = [&text](const char* what, std::initializer_list<std::string_view> allowed) {
    const std::string_view spelled = text.word_in_line();
    std::string word = lower_case(spelled);
    if (std::find(allowed.begin(), allowed.end(), word) == allowed.end()) {
      std::string choices;
      for (const auto choice : allowed) choices += join(choices.empty() ? "" : " or ", choice);
      text.refuse(what, " is ", in_quotes(spelled), "; expected ", choices);
    }
    return word;
  };
  find_banner(text);
  one_of("the banner", {"%%matrixmarket", "%matrixmarket"});
  one_of("the object", {"matrix"});
  Banner banner;
  banner.is_array = one_of("the format", {"coordinate", "array"}) == "array";
  banner.is_pattern = one_of("the field", {"real", "double", "integer", "unsigned-integer",
                                           "pattern"}) == "pattern";
  const std::string symmetry =
      one_of("the symmetry", {"general", "symmetric", "skew-symmetric", "hermitian"});
  banner.mirror = symmetry == "general" ? 0 : symmetry == "skew-symmetric" ? -1 : 1;
  if (banner.is_array && banner.is_pattern) text.refuse("an array cannot be a pattern");
  text.next_line();
  text.skip_titles();
  return banner;
}

void add(Entries& matrix, const Banner& banner, int64_t row, int64_t column, double value) {
  const Entry entry{static_cast<int32_t>(row), static_cast<int32_t>(column), value};
  matrix.entries.push_back(entry);
  if (banner.mirror != 0 && row != column) {
    matrix.entries.push_back({entry.column, entry.row, banner.mirror * value});
  }
}

void read_array(TextReader& text, const Banner& banner, Entries& matrix) {
  const int64_t below = matrix.rows * (matrix.rows + banner.mirror) / 2;
  text.expect_room_for(banner.mirror == 0 ? matrix.rows * matrix.columns : below);
  for (int64_t column = 0; column < matrix.columns && matrix.rows > 0; ++column) {
    const int64_t first = banner.mirror == 0 ? 0 : column + (banner.mirror < 0 ? 1 : 0);
    for (int64_t row = first; row < matrix.rows; ++row) {
      const double value = text.real("a value");
      if (value != 0) add(matrix, banner, row, column, value);
    }
  }
}

void read_coordinates(TextReader& text, const Banner& banner, Entries& matrix) {
  const int64_t count = text.integer("the entry count", 0, max_file_extent * max_file_extent);
  text.expect_room_for(count * (banner.is_pattern ? 2 : 3));
  if (count > 0) text.skip_titles();
  // One entry to a line, so that a missing number cannot shift all those after it.
  const auto expect_line_end = [&](bool expected) {
    if (text.at_line_end() == expected) return;
    text.refuse(
        expected ? in_quotes(text.word_in_line()) + " follows the entry" : "the entry is cut short",
        "; expected ",
        banner.is_pattern ? "a row and a column, as in any pattern"
                          : "a row, a column and a value");
  };
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t row = text.integer("a row index", 1, matrix.rows);
    expect_line_end(false);
    const int64_t column = text.integer("a column index", 1, matrix.columns);
    expect_line_end(banner.is_pattern);
    add(matrix, banner, row - 1, column - 1, banner.is_pattern ? 1 : text.real("a value"));
    expect_line_end(true);
  }
}

}  // namespace

Entries parse_mtx(const std::string& name, std::string_view bytes) {
  TextReader text(name, bytes, "%#");
  const Banner banner = read_banner(text);
  Entries matrix;
  matrix.is_pattern = banner.is_pattern;
  matrix.rows = text.integer("the row count", 0, max_file_extent);
  matrix.columns = text.integer("the column count", 0, max_file_extent);
  if (banner.mirror != 0 && matrix.rows != matrix.columns) {
    text.refuse("a symmetric matrix is ", matrix.rows, " by ", matrix.columns,
                "; expected a square one");
  }
  (banner.is_array ? read_array : read_coordinates)(text, banner, matrix);
  if (!text.at_end()) text.refuse("more entries follow than the header declares");
  return matrix;
}

}  // namespace sievelet::formats

// Tables in text, as spreadsheets and scripts write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/text.hpp"

namespace sievelet::formats {

/// Walks the rows that are not blank. Each row shows its own separator, so a title needs none.
class CsvReader {
 public:
  static constexpr size_t max_cells = 16'384;

  CsvReader(std::string name, std::string_view bytes);

  /// False at the end.
  bool next_row();

  /// Without their quotes and the spaces around them.
  [[nodiscard]] const std::vector<std::string>& cells() const { return cells_; }
  /// The number of cells up to the last that is not empty.
  [[nodiscard]] size_t filled() const;
  /// A space if the row has no other.
  [[nodiscard]] char separator() const { return separator_; }
  /// Whether the line starts with `#`. Its cells are what follows, since numpy puts a header there.
  [[nodiscard]] bool is_comment() const { return is_comment_; }
  /// Empty unless the cell can be only one number: "1,234" is one only between semicolons.
  [[nodiscard]] std::optional<double> number(size_t place) const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(name_, ":", line_at(text_, start_), ": ", parts...);
  }

 private:
  [[nodiscard]] bool starts_comment(size_t at) const;
  [[nodiscard]] size_t closing_quote(size_t opening) const;
  template <class Plain, class Quoted>
  size_t scan_row(const Plain& plain, const Quoted& quoted) const;
  void choose_separator();
  void split_row();

  std::string name_;
  std::string text_;
  size_t start_ = 0;  ///< of this row
  size_t next_ = 0;
  bool is_comment_ = false;
  char separator_ = ',';
  std::vector<std::string> cells_;
};

}  // namespace sievelet::formats

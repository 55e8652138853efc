// Tables in text, as spreadsheets and scripts write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/text.hpp"

namespace sievelet::formats {

/// Walks the rows that are not blank. One separator holds for the whole file.
class CsvReader {
 public:
  static constexpr size_t max_cells = 16'384;
  /// Of the tables that this reads, which tells their rows from titles.
  static constexpr size_t min_numbers = 4;

  CsvReader(std::string name, std::string_view bytes);

  /// False at the end.
  bool next_row();

  /// Without their quotes and the spaces around them.
  [[nodiscard]] const std::vector<std::string>& cells() const { return cells_; }
  /// The number of cells up to the last that is not empty.
  [[nodiscard]] size_t filled() const;
  /// Whether the line starts with "# ". Its cells are what follows, since numpy puts a header
  /// there.
  [[nodiscard]] bool is_comment() const { return is_comment_; }
  /// Empty unless the text can be only one number: "1,234" is one only between semicolons.
  [[nodiscard]] std::optional<double> number(std::string_view text) const;
  [[nodiscard]] size_t count_numbers() const;

  /// The line on which this row starts. It is counted anew for each call.
  [[nodiscard]] int64_t line() const { return line_at(text_, start_); }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(name_, ":", line(), ": ", parts...);
  }

 private:
  [[nodiscard]] size_t merit_of(char separator);
  [[nodiscard]] bool starts_remark(size_t at) const;
  size_t read_quoted(size_t opening);
  void split_row();

  std::string name_;
  std::string text_;
  size_t start_ = 0;  ///< of this row
  size_t next_ = 0;
  bool is_comment_ = false;
  char separator_ = ',';  ///< a space stands for any run of spaces and tabs
  std::vector<std::string> cells_;
};

}  // namespace sievelet::formats

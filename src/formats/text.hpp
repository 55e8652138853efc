// Reading text files as people save them: any line ending, a byte-order mark, loose spacing.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/errors.hpp"
#include "core/numbers.hpp"

namespace sievelet::formats {

/// UTF-8 without a byte-order mark, from that or from UTF-16 with one. `name` is for messages.
std::string as_utf8(const std::string& name, std::string_view bytes);

/// The number of the line that holds a byte, from 1.
int64_t line_at(std::string_view text, size_t position);

inline bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::string lower_case(std::string_view text);
std::string_view trimmed(std::string_view text);

std::optional<int64_t> parse_integer(std::string_view word);
std::optional<double> parse_real(std::string_view word);

/// Walks the lines and words of a text, and knows its place for error messages.
class TextReader {
 public:
  /// A comment runs from any of `comment_marks` to the end of its line.
  TextReader(std::string name, std::string_view bytes, std::string_view comment_marks);

  /// Moves to the next line that is not blank; false at the end.
  bool next_line(bool keep_comments = false);
  [[nodiscard]] std::string_view rest_of_line() const { return line_; }

  /// The next word of this line, or an empty one. Commas, semicolons and quotes count as spaces.
  std::string_view word_in_line();
  /// The next word, on this line or a later one; `what` names it if the text ends first.
  std::string_view word(std::string_view what);
  [[nodiscard]] bool at_line_end() const;
  /// Moves to the next word, if there is one.
  bool at_end();
  /// Moves past lines that start with a word and are mostly words, such as a title or a header.
  void skip_titles();

  int64_t integer(std::string_view what, int64_t lowest, int64_t highest);
  /// A comma is a decimal mark in a number that follows a semicolon.
  double real(std::string_view what);

  /// Refuses a header that promises more numbers than the rest of the text has room for.
  void expect_room_for(int64_t numbers) const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(name_, ":", line_number_ > 0 ? line_number_ : 1, ": ", parts...);
  }

 private:
  std::string name_;
  std::string text_;
  std::string_view comment_marks_;
  size_t position_ = 0;
  std::string_view line_;
  int64_t line_number_ = 0;
};

}  // namespace sievelet::formats

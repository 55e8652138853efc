#include "formats/text.hpp"
#include "formats/quoting.hpp"

#include <iconv.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace sievelet::formats {
namespace {

constexpr std::string_view spaces = " \t\v\f\r\n";
constexpr std::string_view separators = " \t\v\f,;\"";

std::string_view without_plus(std::string_view word) {
  return word.starts_with('+') && !word.starts_with("+-") ? word.substr(1) : word;
}

}  // namespace

std::string as_utf8(const std::string& name, std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  if (!bytes.starts_with("\xFE\xFF") && !bytes.starts_with("\xFF\xFE")) return std::string(bytes);
  iconv_t decoder = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(decoder) == -1) {
    fail(name, ": is UTF-16, which this system's iconv lacks; expected UTF-8");
  }
  std::string source(bytes);
  std::string text(source.size() / 2 * 3, '\0');
  char* from = source.data();
  char* to = text.data();
  size_t unread = source.size();
  size_t room = text.size();
  iconv(decoder, &from, &unread, &to, &room);
  iconv_close(decoder);
  if (unread > 0) fail(name, ": starts as UTF-16, but does not go on so; expected UTF-8 or UTF-16");
  text.resize(text.size() - room);
  return text;
}

int64_t line_at(std::string_view text, size_t position) {
  int64_t line = 1;
  for (size_t at = 0; at < std::min(position, text.size()); ++at) {
    if (text[at] == '\n' || (text[at] == '\r' && !text.substr(at).starts_with("\r\n"))) ++line;
  }
  return line;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(spaces) + 1 - first);
}

std::optional<int64_t> parse_integer(std::string_view word) {
  word = without_plus(word);
  int64_t value = 0;
  const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (status != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return value;
}

std::optional<double> parse_real(std::string_view word) {
  std::string spelled(without_plus(word));
  for (char& letter : spelled) {
    if (letter == 'D' || letter == 'd') letter = 'e';  // Fortran's exponent
  }
  double value = 0;
  const char* last = spelled.data() + spelled.size();
  const auto [end, status] = std::from_chars(spelled.data(), last, value);
  if (status == std::errc::invalid_argument || end != last) return std::nullopt;
  if (status == std::errc()) return value;
  long double wide = 1;  // tells a number that is too small from one that is too large
  std::from_chars(spelled.data(), last, wide);
  return std::abs(wide) < 1 ? std::optional(static_cast<double>(wide)) : std::nullopt;
}

TextReader::TextReader(std::string name, std::string_view bytes, std::string_view comment_marks)
    : name_(std::move(name)), text_(as_utf8(name_, bytes)), comment_marks_(comment_marks) {}

bool TextReader::next_line(bool keep_comments) {
  const std::string_view text = text_;
  line_ = {};
  while (line_.empty() && position_ < text.size()) {
    const size_t end = std::min(text.find_first_of("\r\n", position_), text.size());
    line_ = text.substr(position_, end - position_);
    position_ = end + (text.substr(end).starts_with("\r\n") ? 2 : 1);
    ++line_number_;
    line_ = trimmed(keep_comments ? line_ : line_.substr(0, line_.find_first_of(comment_marks_)));
  }
  return !line_.empty();
}

std::string_view TextReader::word_in_line() {
  line_.remove_prefix(std::min(line_.find_first_not_of(separators), line_.size()));
  const std::string_view word = line_.substr(0, line_.find_first_of(separators));
  line_.remove_prefix(word.size());
  return word;
}

bool TextReader::at_line_end() const {
  return line_.find_first_not_of(separators) == std::string_view::npos;
}

bool TextReader::at_end() {
  while (at_line_end()) {
    if (!next_line()) return true;
  }
  return false;
}

void TextReader::skip_titles() {
  while (!at_end()) {
    const std::string_view line = line_;
    bool is_title = !parse_real(word_in_line());
    int64_t lead_of_words = 1;
    for (auto word = word_in_line(); is_title && !word.empty(); word = word_in_line()) {
      lead_of_words += parse_real(word) ? -1 : 1;
    }
    if (is_title && lead_of_words >= 0) continue;
    line_ = line;
    return;
  }
}

std::string_view TextReader::word(std::string_view what) {
  if (at_end()) refuse("the file ends; expected ", what);
  return word_in_line();
}

int64_t TextReader::integer(std::string_view what, int64_t lowest, int64_t highest) {
  const std::string_view spelled = word(what);
  const auto value = parse_integer(spelled);
  if (!value || *value < lowest || *value > highest) {
    refuse(what, " is ", in_quotes(spelled), "; expected ",
           lowest > highest    ? "none at all"
           : lowest == highest ? join(lowest)
                               : join("a whole number from ", lowest, " to ", highest));
  }
  return *value;
}

double TextReader::real(std::string_view what) {
  const std::string_view whole = word(what);
  std::string spelled(whole);
  if (line_.size() > 1 && line_[0] == ',' && is_digit(line_[1])) {
    // Commas separate the numbers of a line only if nothing else does.
    const std::string_view before(text_.data(), whole.data() - text_.data());
    const std::string_view gap = before.substr(before.find_last_not_of(separators) + 1);
    if (gap.find(';') != std::string_view::npos) {
      spelled += join('.', word_in_line());
    } else if (!gap.empty() && gap.find(',') == std::string_view::npos) {
      refuse(what, " is ", in_quotes(join(whole, ',', word_in_line())),
             "; expected a number with a decimal point");
    }
  }
  const auto value = parse_real(spelled);
  if (!value) refuse(what, " is ", in_quotes(spelled), "; expected a number");
  return *value;
}

void TextReader::expect_room_for(int64_t numbers) const {
  const size_t left = text_.size() - std::min(position_, text_.size()) + line_.size();
  if (numbers > static_cast<int64_t>(left / 2 + 1)) {
    refuse("the header promises ", numbers, " numbers, but only ", left, " bytes follow");
  }
}

}  // namespace sievelet::formats

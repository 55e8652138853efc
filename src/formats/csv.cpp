#include "formats/csv.hpp"

#include <algorithm>

namespace sievelet::formats {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr size_t longest_number = 100;

bool is_among(char letter, std::string_view letters) { return letters.find(letter) != npos; }

}  // namespace

CsvReader::CsvReader(std::string name, std::string_view bytes)
    : name_(std::move(name)), text_(as_utf8(name_, bytes)) {
  if (!text_.ends_with('\n')) text_ += '\n';
  separator_ = *std::ranges::max_element(std::string_view(",;\t| "), {},
                                         [this](char separator) { return merit_of(separator); });
  next_ = 0;
}

/// How much the first rows look like a table. Rows of numbers decide, and a header breaks a tie,
/// but not in favour of spaces, which any title has.
size_t CsvReader::merit_of(char separator) {
  separator_ = separator;
  next_ = 0;
  size_t merit = 0;
  try {
    for (int rows = 0; rows < 100 && next_row(); rows += is_comment_ ? 0 : 1) {
      if (is_comment_ || cells_.size() < min_numbers) continue;
      merit += count_numbers() >= min_numbers ? 100 : separator == ' ' ? 0 : 1;
    }
  } catch (const Error&) {
    return merit;  // if this separator wins, the error comes again
  }
  return merit;
}

bool CsvReader::next_row() {
  while (next_ < text_.size()) {
    start_ = text_.find_first_not_of(' ', next_);
    is_comment_ = text_.compare(start_, 2, "# ") == 0;
    split_row();
    if (filled() > 0) return true;
  }
  return false;
}

size_t CsvReader::filled() const {
  return cells_.rend() - std::find_if_not(cells_.rbegin(), cells_.rend(),
                                          [](const std::string& cell) { return cell.empty(); });
}

std::optional<double> CsvReader::number(std::string_view text) const {
  std::string cell(text);
  if (const size_t comma = cell.find(','); comma != npos && is_digit(cell[comma + 1])) {
    const size_t first = cell.starts_with('-') ? 1 : 0;
    const bool may_mark_thousands =
        cell.size() - comma == 4 && comma - first <= 3 && cell[first] != '0';
    if (may_mark_thousands && separator_ != ';') return std::nullopt;
    cell[comma] = '.';
  }
  return parse_real(cell);
}

size_t CsvReader::count_numbers() const {
  return std::ranges::count_if(cells_,
                               [this](const auto& cell) { return number(cell).has_value(); });
}

/// A `#` after a row's numbers starts a remark. In "C#", "car #2" and "12 #A" it is a letter.
bool CsvReader::starts_remark(size_t at) const {
  const std::string_view cell = trimmed(cells_.back());
  if (cells_.size() < min_numbers || cell.size() > longest_number) return false;
  const bool stands_alone = is_among(text_[at + 1], " \t\r\n");
  if (cell.empty()) return stands_alone && is_among(separator_, " \t");
  return number(cell) && (stands_alone || !parse_integer(cell));
}

/// Returns the place of the closing quote.
size_t CsvReader::read_quoted(size_t opening) {
  for (size_t at = opening + 1; at < text_.size(); ++at) {
    if (text_[at] == '"' && is_among(text_[at + 1], ",;|\t \r\n")) return at;
    if (text_[at] == '"' && text_[++at] != '"') break;
    cells_.back() += text_[at];
  }
  refuse("a quote is opened; expected one that closes it at the end of its cell");
}

void CsvReader::split_row() {
  cells_.assign(1, "");
  size_t at = start_ + (is_comment_ ? 1 : 0);
  for (; !is_among(text_[at], "\r\n") && !(text_[at] == '#' && starts_remark(at)); ++at) {
    const char letter = text_[at];
    const bool is_padding = is_among(letter, " \t") && cells_.back().empty();
    if (separator_ == ' ' ? is_among(letter, " \t") && !is_padding : letter == separator_) {
      if (cells_.size() == max_cells)
        refuse("there are more than ", max_cells, " cells, the limit");
      cells_.emplace_back();
    } else if (letter == '"' && cells_.back().empty() && !is_comment_) {
      at = read_quoted(at);
    } else if (!is_padding) {
      cells_.back() += letter;
    }
  }
  next_ = text_.find_first_of("\r\n", at) + 1;
  for (std::string& cell : cells_) cell = std::string(trimmed(cell));
}

}  // namespace sievelet::formats

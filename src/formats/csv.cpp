#include "formats/csv.hpp"

#include <algorithm>
#include <array>

namespace sievelet::formats {
namespace {

constexpr size_t npos = std::string_view::npos;
/// A later one wins over an earlier one, which may be part of a cell.
constexpr std::string_view separators = ",|\t;";
/// What may stand beside a quoted text.
constexpr std::string_view boundaries = ",|\t; \r\n";

/// What a spreadsheet leaves in a cell that it cannot compute. As a comment it would hide a row.
bool starts_with_error(std::string_view text) {
  return std::ranges::any_of(
      std::array{"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"},
      [text](const char* error) { return text.starts_with(error); });
}

}  // namespace

CsvReader::CsvReader(std::string name, std::string_view bytes)
    : name_(std::move(name)), text_(as_utf8(name_, bytes)) {}

bool CsvReader::next_row() {
  while (next_ < text_.size()) {
    start_ = std::min(text_.find_first_not_of(' ', next_), text_.size());
    is_comment_ =
        text_[start_] == '#' && !starts_with_error(std::string_view(text_).substr(start_));
    if (is_comment_) ++start_;
    choose_separator();
    split_row();
    if (filled() > 0) return true;
  }
  return false;
}

size_t CsvReader::filled() const {
  return cells_.rend() - std::find_if_not(cells_.rbegin(), cells_.rend(),
                                          [](const std::string& cell) { return cell.empty(); });
}

std::optional<double> CsvReader::number(size_t place) const {
  std::string cell = cells_[place];
  if (const size_t comma = cell.find(','); comma != npos) {
    const size_t first = cell.starts_with('-') ? 1 : 0;
    const bool may_mark_thousands =
        cell.size() - comma == 4 && comma - first <= 3 && cell[first] != '0';
    if (may_mark_thousands && separator_ != ';') return std::nullopt;
    cell[comma] = '.';
  }
  return parse_real(cell);
}

/// After a number or a space, `#` starts a comment, but "C#" and "car #2" are names.
bool CsvReader::starts_comment(size_t at) const {
  const std::string_view before = std::string_view(text_).substr(start_, at - start_);
  const std::string_view words = before.substr(0, before.find_last_not_of(' ') + 1);
  const char next = text_[at + 1];
  if (starts_with_error(std::string_view(text_).substr(at))) return false;
  return before.find_last_not_of(" \t") == npos ||
         parse_real(words.substr(words.find_last_of(",|\t; #") + 1)) ||
         (before.ends_with(' ') && !is_digit(next)) || (before.ends_with('\t') && next == ' ');
}

size_t CsvReader::closing_quote(size_t opening) const {
  size_t at = text_.find('"', opening + 1);
  while (at != npos && text_[at + 1] == '"') at = text_.find('"', at + 2);
  if (at == npos || (at + 1 < text_.size() && boundaries.find(text_[at + 1]) == npos)) {
    refuse("a quote is opened; expected one that closes it at the end of its cell");
  }
  return at;
}

/// Passes on the row's letters and quoted texts, and returns where the row ends.
template <class Plain, class Quoted>
size_t CsvReader::scan_row(const Plain& plain, const Quoted& quoted) const {
  size_t at = start_;
  for (; at < text_.size() && text_[at] != '\r' && text_[at] != '\n'; ++at) {
    const char letter = text_[at];
    if (letter == '#' && starts_comment(at)) break;
    // A quote within a word is an inch mark, and one in a comment need not be closed.
    if (letter != '"' || is_comment_ || (at > start_ && boundaries.find(text_[at - 1]) == npos)) {
      plain(letter);
      continue;
    }
    const size_t end = closing_quote(at);
    quoted(std::string_view(text_).substr(at + 1, end - at - 1));
    at = end;
  }
  return std::min(text_.find_first_of("\r\n", at), text_.size());
}

void CsvReader::choose_separator() {
  std::array<size_t, separators.size()> counts{};
  char previous = 0;
  scan_row(
      [&](char letter) {
        const bool is_padding = letter == '\t' && previous == ',';
        if (const size_t kind = separators.find(letter); kind != npos && !is_padding) {
          ++counts[kind];
        }
        previous = letter;
      },
      [](std::string_view) {});
  // Rows have at least four cells, so a mark that is rarer than that is part of some text.
  separator_ = ' ';
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    if (counts[kind] >= 3) separator_ = separators[kind];
  }
}

void CsvReader::split_row() {
  cells_.assign(1, "");
  const auto plain = [this](char letter) {
    const bool by_blanks = separator_ == ' ';
    if (letter != separator_ && !(by_blanks && letter == '\t')) {
      cells_.back() += letter;
    } else if (!by_blanks || !cells_.back().empty()) {
      if (cells_.size() == max_cells) {
        refuse("there are more than ", max_cells, " cells, the limit");
      }
      cells_.emplace_back();
    }
  };
  const auto quoted = [this](std::string_view text) {
    for (size_t at = 0; at < text.size(); at += text[at] == '"' ? 2 : 1) cells_.back() += text[at];
  };
  next_ = scan_row(plain, quoted) + 1;
  for (std::string& cell : cells_) cell = std::string(trimmed(cell));
  // A spreadsheet's empty row may be narrower than four cells.
  if (cells_[0].find_first_not_of(separators) == npos && filled() == 1) cells_[0].clear();
}

}  // namespace sievelet::formats

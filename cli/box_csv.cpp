#include <algorithm>
#include <cmath>
#include <set>

#include "box_columns.hpp"
#include "box_text.hpp"
#include "formats/quoting.hpp"

namespace sievelet::cli {
namespace {

using formats::CsvReader;
using Cells = std::vector<std::string>;
using Place = Columns::Place;

std::string count_of_cells(size_t count) {
  return count == 1 ? "there is 1 cell" : join("there are ", count, " cells");
}

/// Rows that could have been meant in another way than they were read.
struct Doubts {
  int64_t first_line = 0;
  int64_t count = 0;

  void add(const CsvReader& table) {
    if (count++ == 0) first_line = table.line();
  }
  void report(const char* what, BoxFile& file) const {
    if (count == 0) return;
    const std::string others = count > 1 ? join(" (and ", count - 1, " more)") : "";
    file.warnings.push_back(join("line ", first_line, others, ' ', what));
  }
};

class BoxTable {
 public:
  BoxTable(const std::string& name, std::string_view bytes) : table_(name, bytes) {}

  BoxFile read() && {
    bool has_row = table_.next_row();
    while (has_row && take_heading()) has_row = table_.next_row();
    if (!has_row && !header_.coordinates && header_.width > 0) {
      table_.refuse("there is no row of numbers");
    }
    const Columns columns = has_row ? settle_columns() : Columns{.score = 0};
    // Columns that are not used may be left off, but then from every row.
    const size_t fewest = has_row ? std::clamp(cells().size(), needed(columns), columns.width) : 0;
    for (; has_row; has_row = table_.next_row()) {
      if (headings_.contains(cells()) || skip_comment(columns)) continue;
      if (cells().size() < fewest || table_.filled() > columns.width) {
        table_.refuse(count_of_cells(table_.filled()), "; expected ", columns.width);
      }
      add_row(columns);
    }
    return finish(columns);
  }

 private:
  [[nodiscard]] const Cells& cells() const { return table_.cells(); }
  static size_t needed(const Columns& columns) { return 1 + std::ranges::max(columns.used()); }

  /// A row that starts with `#` and no space is data if it fits the table, as the label "#7" does.
  bool skip_comment(const Columns& columns) {
    if (!table_.is_comment()) {
      if (!cells()[0].starts_with('#')) return false;
      const bool fits = columns.coordinates && cells().size() >= needed(columns) &&
                        table_.filled() <= columns.width;
      const bool hides_number = fits && table_.number(cells()[0].substr(1)) &&
                                (std::ranges::count(*columns.coordinates, 0) || columns.score == 0);
      if (fits && !hides_number) return false;
    }
    if (table_.count_numbers() >= CsvReader::min_numbers - 1) skipped_.add(table_);
    return true;
  }

  /// Whether the row stands above the first box: a comment, a title or the header.
  bool take_heading() {
    const Columns& known = header_.coordinates ? header_ : commented_;
    const size_t numbers = table_.count_numbers();
    if (skip_comment(known)) {
      if (Columns named = columns_named(table_); named.coordinates) commented_ = std::move(named);
    } else if (numbers > (header_.coordinates ? 0 : 2) || table_.number(cells()[0]) ||
               is_empty_image(known)) {
      return false;
    } else if (Columns named = columns_named(table_); named.coordinates || !header_.coordinates) {
      if (numbers > 0 && table_.filled() >= CsvReader::min_numbers) skipped_.add(table_);
      header_ = std::move(named);
      header_cells_ = table_.filled();
    } else if (cells().size() >= CsvReader::min_numbers) {
      skipped_.add(table_);
    }
    if (numbers == 0) headings_.insert(cells());
    return true;
  }

  /// At the first box. Without names there must be four coordinates, a score and a class.
  [[nodiscard]] Columns settle_columns() const {
    const size_t width = table_.filled();
    if (header_.coordinates) return header_;
    if (commented_.coordinates && (commented_.width == width || is_empty_image(commented_))) {
      return commented_;
    }
    constexpr const char* advice = "; expected a header that names x1, y1, x2, y2 and score";
    const bool has_header = header_cells_ == width;
    if (width < 4 || width > 6) {
      table_.refuse(count_of_cells(width), "; expected 4 coordinates, a score and a class");
    }
    if (cells()[0].empty() || (has_header && header_.names[0].empty())) {
      table_.refuse("the first column has no name, and may be a row number", advice);
    }
    if (has_header && (header_.score.value_or(4) != 4 || header_.class_name.value_or(5) != 5 ||
                       !header_.image.empty())) {
      table_.refuse("the header does not say which columns are the coordinates", advice);
    }
    const Cells counting = {"0", "1", "2", "3", "4", "5"};
    if (!has_header && width > 4 &&
        std::equal(counting.begin(), counting.begin() + int(width), cells().begin())) {
      table_.refuse("0, 1, 2, 3, 4 may be a box or the columns' numbers", advice);
    }
    return {.coordinates = {{0, 1, 2, 3}},
            .format = has_header ? std::nullopt : std::optional(BoxFormat::xyxy),
            .score = width > 4 ? Place(4) : std::nullopt,
            .class_name = width > 5 ? Place(5) : std::nullopt,
            .width = width};
  }

  /// A row that names an image in which nothing was found.
  [[nodiscard]] bool is_empty_image(const Columns& columns) const {
    if (!columns.coordinates || cells().size() < needed(columns)) return false;
    const auto is_empty = [this](size_t place) { return cells()[place].empty(); };
    return !std::ranges::all_of(columns.image, is_empty) &&
           std::ranges::all_of(*columns.coordinates, is_empty) &&
           (!columns.score || is_empty(*columns.score));
  }

  [[nodiscard]] float number_at(size_t place) const {
    const auto value = as_float32(table_.number(cells()[place]));
    if (!value) {
      table_.refuse("cell ", place + 1, " is ", in_quotes(cells()[place]),
                    "; expected a number such as 1234.5 that float32 can hold");
    }
    return *value;
  }

  void add_row(const Columns& columns) {
    if (is_empty_image(columns)) return list_.add_empty_row();
    BoxList::Box box;
    std::ranges::transform(columns.coordinates.value_or(std::array<size_t, 4>{}),
                           box.coordinates.begin(),
                           [this](size_t place) { return number_at(place); });
    if (columns.score) box.score = number_at(*columns.score);
    if (columns.class_name) box.class_name = cells()[*columns.class_name];
    for (const size_t place : columns.image) box.image_names.push_back(cells()[place]);
    // A spreadsheet's row of sums would pass for a box. The name is not enough: it may be a class.
    if (++boxes_ > 2 && std::abs(box.coordinates[2] - sum_) <= 1e-4 * sum_ &&
        plain_name(cells()[0]).find("total") != std::string::npos) {
      table_.refuse("this row adds up those above it; expected only boxes");
    }
    sum_ += box.coordinates[2];
    if (cells()[0].starts_with('#')) kept_.add(table_);
    list_.add(box);
  }

  BoxFile finish(const Columns& columns) {
    BoxFile file = std::move(list_).finish(columns.format);
    file.has_names = !columns.names.empty();
    if (!columns.score) file.scores.reset();
    if (!columns.class_name) file.classes.reset();
    skipped_.report("may be a box, but is skipped as a comment or a title", file);
    kept_.report(R"(starts with #, but is read as a box; a comment starts with "# ")", file);
    const std::vector<size_t> used = columns.used();
    std::string unused;  // one of them may be meant as a class or an image
    for (size_t place = 0; place < columns.names.size(); ++place) {
      if (std::ranges::count(used, place) > 0 || columns.names[place].empty()) continue;
      unused += (unused.empty() ? "" : ", ") + in_quotes(columns.names[place]);
    }
    if (!unused.empty()) file.warnings.push_back("these columns are not used: " + unused);
    return file;
  }

  CsvReader table_;
  Columns header_;  ///< of the last title, or the last one that names coordinates
  size_t header_cells_ = 0;
  Columns commented_;
  std::set<Cells> headings_;  ///< files that were joined repeat them
  BoxList list_;
  int64_t boxes_ = 0;
  double sum_ = 0;  ///< of the third coordinate, which is a width or a right edge
  Doubts skipped_;
  Doubts kept_;
};

}  // namespace

BoxFile parse_box_csv(const std::string& name, std::string_view bytes) {
  return BoxTable(name, bytes).read();
}

}  // namespace sievelet::cli

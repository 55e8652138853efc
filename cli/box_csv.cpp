#include <algorithm>
#include <cmath>

#include "box_text.hpp"
#include "formats/csv.hpp"
#include "formats/quoting.hpp"

namespace sievelet::cli {
namespace {

using formats::CsvReader;
using Cells = std::vector<std::string>;
using Place = std::optional<size_t>;

/// Which cell holds what.
struct Columns {
  std::optional<std::array<size_t, 4>> coordinates;
  std::optional<BoxFormat> format = BoxFormat::xyxy;
  Place score, class_name, image_name;
  size_t width = 0;

  [[nodiscard]] size_t needed() const {
    return 1 + std::max({std::ranges::max(*coordinates), score.value_or(0), class_name.value_or(0),
                         image_name.value_or(0)});
  }
  [[nodiscard]] bool uses(size_t place) const {
    return std::ranges::count(*coordinates, place) > 0 || place == score || place == class_name ||
           place == image_name;
  }
};

std::string count_of_cells(size_t count) {
  return count == 1 ? "there is 1 cell" : join("there are ", count, " cells");
}

/// "X_min (px)" and "bbox_xmin" are "xmin".
std::string plain_name(const std::string& cell) {
  std::string name = formats::lower_case(cell.substr(0, cell.find_first_of("([")));
  std::erase_if(name, [](char letter) { return std::string_view(" _-.").find(letter) < 4; });
  for (const std::string_view prefix : {"bbox", "box", "bb"}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

Columns columns_named(const CsvReader& table) {
  using Spellings = std::initializer_list<std::string_view>;
  Cells names;
  std::ranges::transform(table.cells(), std::back_inserter(names), plain_name);
  const auto find = [&](Spellings spellings) -> Place {
    for (const std::string_view spelling : spellings) {
      const auto name = std::ranges::find(names, spelling);
      if (name == names.end()) continue;
      if (!table.is_comment() && std::count(name, names.end(), spelling) > 1) {
        table.refuse("two columns are named ", spelling, "; expected one");
      }
      return name - names.begin();
    }
    return std::nullopt;
  };
  Columns columns{.width = table.filled()};
  const auto offer = [&](BoxFormat format, Place a, Place b, Place c, Place d) {
    if (columns.coordinates || !a || !b || !c || !d) return;
    columns.coordinates = {*a, *b, *c, *d};
    columns.format = format;
  };
  const Place left = find({"x1", "xmin", "left", "x", "x0"});
  const Place top = find({"y1", "ymin", "top", "y", "y0"});
  const Place width = find({"w", "width"});
  const Place height = find({"h", "height"});
  offer(BoxFormat::xyxy, left, top, find({"x2", "xmax", "right"}), find({"y2", "ymax", "bottom"}));
  offer(BoxFormat::xyxy, find({"x0"}), find({"y0"}), find({"x1"}), find({"y1"}));
  offer(BoxFormat::cxcywh, find({"cx", "xc", "xcenter", "centerx"}),
        find({"cy", "yc", "ycenter", "centery"}), width, height);
  offer(BoxFormat::xywh, left, top, width, height);
  columns.score = find({"score", "scores", "conf", "confidence", "prob", "probability"});
  columns.class_name =
      find({"class", "classid", "cls", "label", "category", "categoryid", "classes", "labels",
            "classname", "labelid", "labelname", "categoryname"});
  columns.image_name = find({"imageid", "image", "imagename", "imagepath", "img", "imgid",
                             "filename", "file", "frame", "frameid"});
  return columns;
}

/// Finds the columns in what stands above the first box.
class Heading {
 public:
  /// Whether the row belongs to the heading.
  bool take(const CsvReader& table) {
    if (table.is_comment()) {
      if (const Columns named = columns_named(table); named.coordinates) commented_ = named;
      return true;
    }
    if (!is_title(table)) return false;
    has_titles_ = true;
    const Columns named = columns_named(table);
    if (named.coordinates || !header_.coordinates) {
      header_ = named;
      header_cells_ = table.cells();
      header_separator_ = table.separator();
    }
    return true;
  }

  /// `table` is at the first box.
  [[nodiscard]] Columns columns(const CsvReader& table) const {
    if (header_.coordinates) return header_;
    const size_t width = table.filled();
    if (commented_.coordinates && commented_.width == width) return commented_;
    check_plain_order(table);
    return {.coordinates = {{0, 1, 2, 3}},
            .format = has_header(table) ? std::nullopt : std::optional(BoxFormat::xyxy),
            .score = width > 4 ? Place(4) : std::nullopt,
            .class_name = width > 5 ? Place(5) : std::nullopt,
            .width = width};
  }

  /// Files that were joined repeat their header.
  [[nodiscard]] bool is_repeated(const CsvReader& table) const {
    return table.cells() == header_cells_;
  }
  [[nodiscard]] bool has_only_titles() const { return has_titles_ && !header_.coordinates; }

  /// The names of the columns that are not read, one of which may be meant as a class or an image.
  [[nodiscard]] std::string unused_names() const {
    std::string names;
    for (size_t place = 0; header_.coordinates && place < header_.width; ++place) {
      if (header_.uses(place) || header_cells_[place].empty()) continue;
      names += (names.empty() ? "" : ", ") + in_quotes(header_cells_[place]);
    }
    return names;
  }

 private:
  /// A title may hold a date, but a damaged box must not pass for one.
  [[nodiscard]] bool is_title(const CsvReader& table) const {
    int numbers = 0;
    for (size_t place = 0; place < table.filled(); ++place) numbers += table.number(place) ? 1 : 0;
    return numbers == 0 || (!header_.coordinates && numbers <= 2 && !table.number(0));
  }

  /// Whether the last title has a cell for each of this row's.
  [[nodiscard]] bool has_header(const CsvReader& table) const {
    return header_.width == table.filled() && header_separator_ == table.separator();
  }

  /// That nothing speaks against four coordinates, a score and a class.
  void check_plain_order(const CsvReader& table) const {
    constexpr const char* advice = "; expected a header that names x1, y1, x2, y2 and score";
    const size_t width = table.filled();
    if (width < 4 || width > 6) {
      table.refuse(count_of_cells(width), "; expected 4 coordinates, a score and a class");
    }
    if (table.cells()[0].empty() || (has_header(table) && header_cells_[0].empty())) {
      table.refuse("the first column has no name, and may be a row number", advice);
    }
    if (has_header(table) && (header_.score.value_or(4) != 4 ||
                              header_.class_name.value_or(5) != 5 || header_.image_name)) {
      table.refuse("the header does not say which columns are the coordinates", advice);
    }
    const Cells counting = {"0", "1", "2", "3", "4", "5"};
    if (!has_header(table) && width > 4 &&
        std::equal(counting.begin(), counting.begin() + int(width), table.cells().begin())) {
      table.refuse("0, 1, 2, 3, 4 may be a box or the columns' numbers", advice);
    }
  }

  Columns header_;
  Columns commented_;
  Cells header_cells_;
  char header_separator_ = ' ';
  bool has_titles_ = false;
};

BoxList::Box read_box(const CsvReader& table, const Columns& columns) {
  const auto number = [&table](size_t place) {
    const auto value = as_float32(table.number(place));
    if (!value) {
      table.refuse("cell ", place + 1, " is ", in_quotes(table.cells()[place]),
                   "; expected a number such as 1234.5 that float32 can hold");
    }
    return *value;
  };
  BoxList::Box box;
  std::ranges::transform(*columns.coordinates, box.coordinates.begin(), number);
  if (columns.score) box.score = number(*columns.score);
  if (columns.class_name) box.class_name = table.cells()[*columns.class_name];
  if (columns.image_name) box.image_name = table.cells()[*columns.image_name];
  return box;
}

/// A spreadsheet's row of sums would pass for a box. The name is not enough: it may be a class.
bool is_total(const CsvReader& table, double coordinate, double sum_above) {
  return std::abs(coordinate - sum_above) <= 1e-4 * sum_above &&
         plain_name(table.cells()[0]).find("total") != std::string::npos;
}

}  // namespace

BoxFile parse_box_csv(const std::string& name, std::string_view bytes) {
  CsvReader table(name, bytes);
  Heading heading;
  bool has_row = table.next_row();
  while (has_row && heading.take(table)) has_row = table.next_row();
  if (!has_row) {
    if (heading.has_only_titles()) table.refuse("there is no row of numbers");
    return BoxList().finish(BoxFormat::xyxy);
  }
  const Columns columns = heading.columns(table);
  // Columns that are not used may be left off, but then from every row.
  const size_t fewest = std::clamp(table.cells().size(), columns.needed(), columns.width);
  BoxList list;
  int64_t count = 0;
  double sum = 0;  // of the third coordinate, which is a width or a right edge
  for (; has_row; has_row = table.next_row()) {
    if (table.is_comment() || heading.is_repeated(table)) continue;
    if (table.cells().size() < fewest || table.filled() > columns.width) {
      table.refuse(count_of_cells(table.filled()), "; expected ", columns.width);
    }
    const BoxList::Box box = read_box(table, columns);
    if (++count > 2 && is_total(table, box.coordinates[2], sum)) {
      table.refuse("this row adds up those above it; expected only boxes");
    }
    sum += box.coordinates[2];
    list.add(box);
  }
  BoxFile file = std::move(list).finish(columns.format);
  if (!columns.score) file.scores.reset();
  if (!columns.class_name) file.classes.reset();
  if (const std::string names = heading.unused_names(); !names.empty()) {
    file.warnings.push_back("these columns are not used: " + names);
  }
  return file;
}

}  // namespace sievelet::cli

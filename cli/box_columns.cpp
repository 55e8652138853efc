#include "box_columns.hpp"

#include <algorithm>

namespace sievelet::cli {
namespace {

using formats::CsvReader;
using Place = Columns::Place;
using Spellings = std::initializer_list<std::string_view>;

/// A script's header need not have the separator of its rows, as with `numpy.savetxt`.
std::vector<std::string> names_in(const CsvReader& table) {
  if (table.filled() != 1)
    return {table.cells().begin(), table.cells().begin() + int(table.filled())};
  std::string line = " " + table.cells()[0];  // so that no start is read as a byte-order mark
  std::ranges::replace(line, '|', ' ');
  formats::TextReader words("", line, "");
  std::vector<std::string> names;
  while (names.size() < CsvReader::max_cells && !words.at_end())
    names.emplace_back(words.word_in_line());
  return names;
}

}  // namespace

std::vector<size_t> Columns::used() const {
  std::vector<size_t> places = image;
  if (coordinates) places.insert(places.end(), coordinates->begin(), coordinates->end());
  if (score) places.push_back(*score);
  if (class_name) places.push_back(*class_name);
  return places;
}

std::string plain_name(const std::string& cell) {
  std::string name = formats::lower_case(cell.substr(0, cell.find_first_of("([")));
  std::erase_if(name, [](char letter) { return std::string_view(" _-.#").find(letter) < 5; });
  for (const std::string_view prefix : {"bbox", "box", "bb"}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

Columns columns_named(const CsvReader& table) {
  Columns columns{.names = names_in(table)};
  columns.width = columns.names.size();
  std::vector<std::string> names;
  std::ranges::transform(columns.names, std::back_inserter(names), plain_name);
  const auto find = [&](Spellings stems, Spellings endings = {""}) -> Place {
    for (const std::string_view stem : stems) {
      for (const std::string_view ending : endings) {
        const std::string spelling = std::string(stem).append(ending);
        const auto name = std::ranges::find(names, spelling);
        if (name == names.end()) continue;
        const bool is_header = !table.is_comment() && table.filled() > 1;
        if (is_header && std::count(name, names.end(), spelling) > 1) {
          table.refuse("two columns are named ", spelling, "; expected one");
        }
        return name - names.begin();
      }
    }
    return std::nullopt;
  };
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
  const Spellings endings = {"id",  "",       "name", "path", "file", "index",
                             "idx", "number", "num",  "no",   "nr"};
  for (const Place part :
       {find({"video", "clip", "camera"}, endings), find({"image", "img", "file"}, endings),
        find({"frame", "page"}, endings)}) {
    if (part) columns.image.push_back(*part);
  }
  return columns;
}

}  // namespace sievelet::cli

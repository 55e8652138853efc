#include "box_files.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "formats/text.hpp"
#include "workbench/inputs.hpp"

namespace sievelet::cli {
namespace {

/// Numbers each distinct name in the order that they appear.
class Names {
 public:
  size_t number_of(const std::string& name) {
    return numbers_.try_emplace(name, numbers_.size()).first->second;
  }

 private:
  std::map<std::string, size_t> numbers_;
};

BoxFile from_rows(const std::string& path, const Array& rows) {
  if (rows.shape.rank() != 2 || rows.shape[1] < 4 || rows.shape[1] > 6) {
    fail(path, ": has shape ", rows.shape,
         "; expected rows of 4 coordinates, a score and a class, ", "or the first 4 or 5 of those");
  }
  const bool is_real = rows.dtype >= DType::float16;
  const Array reals = is_real ? rows : workbench::converted(rows, DType::float64, Device::cpu());
  BoxFile file{reals, reals.slice(1, 0, 4)};
  if (rows.shape[1] > 4) file.scores = reals.select(1, 4);
  if (rows.shape[1] > 5) file.classes = reals.select(1, 5);
  return file;
}

/// Text is read as float32, as a detector wrote it.
BoxFile from_numbers(const std::string& path, const std::vector<float>& numbers, int64_t width) {
  return from_rows(
      path, Array::copy_of({numbers.data(), DType::float32, {std::ssize(numbers) / width, width}}));
}

std::vector<std::string> cells_of(std::string_view line) {
  // A row has at least four cells, so a mark that is rarer than that is part of some text.
  char separator = ' ';
  for (const char mark : {',', '\t', ';'}) {
    if (std::ranges::count(line, mark) >= 3) separator = mark;
  }
  std::vector<std::string> cells(1);
  bool in_quotes = false;
  for (const char letter : line) {
    if (letter == '"') {
      in_quotes = !in_quotes;
    } else if (letter != separator || in_quotes) {
      cells.back() += separator == ';' && letter == ',' ? '.' : letter;  // a decimal comma
    } else if (separator != ' ' || !cells.back().empty()) {
      cells.emplace_back();
    }
  }
  for (std::string& cell : cells) cell = std::string(formats::trimmed(cell));
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

/// Which cells hold the coordinates, the score and the class, as far as a header's names tell.
struct Columns {
  std::vector<size_t> places;
  BoxFormat format = BoxFormat::xyxy;
};

Columns columns_named(const std::vector<std::string>& header) {
  using Spellings = std::initializer_list<std::string_view>;
  Columns columns;
  const auto find = [&](std::initializer_list<Spellings> wanted) {
    std::vector<size_t> found;
    for (const Spellings& spellings : wanted) {
      const auto cell = std::ranges::find_if(header, [&](const std::string& name) {
        return std::ranges::count(spellings, formats::lower_case(name)) > 0;
      });
      if (cell == header.end()) return false;
      found.push_back(cell - header.begin());
    }
    columns.places.insert(columns.places.end(), found.begin(), found.end());
    return true;
  };
  const Spellings left = {"x1", "xmin", "x_min", "left", "x"};
  const Spellings top = {"y1", "ymin", "y_min", "top", "y"};
  const Spellings width = {"w", "width"};
  const Spellings height = {"h", "height"};
  if (find({left, top, {"x2", "xmax", "x_max", "right"}, {"y2", "ymax", "y_max", "bottom"}})) {
    columns.format = BoxFormat::xyxy;
  } else if (find({{"cx", "xc", "x_center", "xcenter"},
                   {"cy", "yc", "y_center", "ycenter"},
                   width,
                   height})) {
    columns.format = BoxFormat::cxcywh;
  } else if (find({left, top, width, height})) {
    columns.format = BoxFormat::xywh;
  }
  if (!columns.places.empty() && find({{"score", "scores", "conf", "confidence", "prob"}})) {
    find({{"class", "class_id", "cls", "label", "category", "category_id"}});
  }
  return columns;
}

BoxFile read_csv(const std::string& path) {
  formats::TextReader text(path, formats::read_file(path), "#");
  Columns columns;
  Names classes;
  std::vector<float> numbers;
  size_t width = 0;
  int titles = 0;
  while (text.next_line()) {
    const auto cells = cells_of(text.rest_of_line());
    if (cells.empty()) continue;
    const auto is_number = [](const std::string& cell) {
      return formats::parse_real(cell).has_value();
    };
    if (width == 0 && std::ranges::none_of(cells, is_number)) {  // a title or a header
      columns = columns_named(cells);
      if (columns.places.empty() && cells.size() > 4 && cells[0].empty()) {
        text.refuse(
            "the first column has no name, and may be a row number; expected a header that names "
            "x1, y1, x2, y2 and score");
      }
      ++titles;
      continue;
    }
    if (width == 0) {
      width = cells.size();
      if (columns.places.empty() && (width < 4 || width > 6)) {
        text.refuse("there are ", width, " cells; expected 4 coordinates, a score and a class");
      }
      for (size_t place = 0, end = columns.places.empty() ? width : 0; place < end; ++place) {
        columns.places.push_back(place);
      }
    }
    if (cells.size() != width || std::ranges::max(columns.places) >= width) {
      text.refuse("there are ", cells.size(), " cells; expected ",
                  std::max(width, std::ranges::max(columns.places) + 1));
    }
    for (size_t field = 0; field < columns.places.size(); ++field) {
      const std::string& cell = cells[columns.places[field]];
      const auto number = formats::parse_real(cell);
      if (field == 5) {
        numbers.push_back(
            static_cast<float>(classes.number_of(number ? std::to_string(*number) : cell)));
        continue;
      }
      if (!number)
        text.refuse("cell ", columns.places[field] + 1, " is ", formats::quoted(cell),
                    "; expected a number");
      numbers.push_back(static_cast<float>(*number));
    }
  }
  if (width == 0 && titles > 0 && columns.places.empty()) text.refuse("there is no row of numbers");
  BoxFile file = from_numbers(path, numbers, width == 0 ? 5 : std::ssize(columns.places));
  file.format = columns.format;
  return file;
}

BoxFile read_coco(const std::string& path) {
  using Json = nlohmann::json;
  const auto limit_depth = [&path](int depth, Json::parse_event_t, Json&) {
    if (depth > 32) fail(path, ": nests deeper than 32, which is the limit");
    return true;
  };
  Json results;
  try {
    results = Json::parse(formats::as_utf8(formats::read_file(path)), limit_depth, true, true);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail(path, ": is not JSON:",
         message.substr(0, message.find("; last read")).substr(message.find(']') + 1));
  }
  if (results.is_object() && results.contains("annotations"))
    results = Json(results["annotations"]);
  if (!results.is_array())
    fail(path, ": holds a JSON ", results.type_name(), "; expected a list of results");
  Names classes;
  Names image_names;
  std::vector<float> numbers;
  std::vector<std::vector<int64_t>> images;
  for (int64_t row = 0; row < std::ssize(results); ++row) {
    const Json& result = results[row];
    const Json box = result.is_object() ? result.value("bbox", Json()) : Json();
    if (!box.is_array() || box.size() != 4 || !result.value("score", Json()).is_number() ||
        !std::all_of(box.begin(), box.end(), [](const Json& each) { return each.is_number(); })) {
      fail(path, ": result ", row, R"( lacks a "bbox" of 4 numbers or a "score"; expected both)");
    }
    numbers.insert(numbers.end(), box.begin(), box.end());
    numbers.push_back(result["score"]);
    numbers.push_back(
        static_cast<float>(classes.number_of(result.value("category_id", Json()).dump())));
    const size_t image = image_names.number_of(result.value("image_id", Json()).dump());
    images.resize(std::max(images.size(), image + 1));
    images[image].push_back(row);
  }
  BoxFile file = from_numbers(path, numbers, 6);
  file.format = BoxFormat::xywh;
  file.images = std::move(images);
  return file;
}

}  // namespace

BoxFile read_boxes(const std::string& path) {
  const std::string extension =
      formats::lower_case(std::filesystem::path(path).extension().string());
  if (extension == ".npy") return from_rows(path, formats::read_npy(path));
  if (extension == ".json") return read_coco(path);
  if (extension == ".csv" || extension == ".tsv" || extension == ".txt") return read_csv(path);
  fail(path, ": has extension ", formats::quoted(extension), "; expected .npy, .csv or .json");
}

}  // namespace sievelet::cli

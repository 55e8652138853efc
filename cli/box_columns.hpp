// Which column of a table of boxes holds what, by the names in its header.
#pragma once

#include <array>

#include "formats/csv.hpp"
#include "sievelet/nms.hpp"

namespace sievelet::cli {

struct Columns {
  using Place = std::optional<size_t>;

  std::optional<std::array<size_t, 4>> coordinates = {};
  std::optional<BoxFormat> format = BoxFormat::xyxy;
  Place score = {};
  Place class_name = {};
  std::vector<size_t> image = {};  ///< together they name it, as a video and a frame do
  size_t width = 0;
  std::vector<std::string> names = {};  ///< empty for a table without a header

  /// Those that are read. There must be coordinates.
  [[nodiscard]] std::vector<size_t> used() const;
};

/// "X_min (px)" and "bbox_xmin" are "xmin".
std::string plain_name(const std::string& cell);

/// What the row that `table` is at would say as a header.
Columns columns_named(const formats::CsvReader& table);

}  // namespace sievelet::cli

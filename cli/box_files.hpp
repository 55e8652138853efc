// Boxes as people keep them: .npy, .csv, or COCO results.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sievelet/array.hpp"
#include "sievelet/nms.hpp"

namespace sievelet::cli {

struct BoxFile {
  Array storage;
  View boxes;
  std::optional<View> scores = {};
  std::optional<View> classes = {};
  /// Empty where a header names the coordinates in a way that is not known.
  std::optional<BoxFormat> format = BoxFormat::xyxy;
  /// The rows of each image, where the file has several.
  std::vector<std::vector<std::int64_t>> images = {};
  /// What was read in a way that the user may not have meant.
  std::vector<std::string> warnings = {};
};

BoxFile read_boxes(const std::string& path);

}  // namespace sievelet::cli

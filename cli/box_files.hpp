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
  BoxFormat format = BoxFormat::xyxy;
  /// The rows of each image, where the file has several.
  std::vector<std::vector<std::int64_t>> images = {};
};

BoxFile read_boxes(const std::string& path);

}  // namespace sievelet::cli

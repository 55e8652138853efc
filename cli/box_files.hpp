// Boxes as people keep them: .npy, .csv, or COCO results.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sievelet/array.hpp"
#include "sievelet/nms.hpp"

namespace sievelet::cli {

/// A file of COCO results as it was written, so that some of them can be written again.
struct CocoText {
  struct Span {
    size_t begin = 0;
    size_t end = 0;
  };

  std::string text;
  Span list;  ///< between its brackets
  std::vector<Span> results;

  /// The same document with only these results in its list.
  [[nodiscard]] std::string with_only(const std::vector<std::int64_t>& kept) const;
};

struct BoxFile {
  Array storage;
  View boxes;
  std::optional<View> scores = {};
  std::optional<View> classes = {};
  /// Empty where a header names the coordinates in a way that is not known.
  std::optional<BoxFormat> format = BoxFormat::xyxy;
  /// Whether a header or keys say what each number is. Otherwise only their order does.
  bool has_names = false;
  /// The first row whose class is a number, but no whole one.
  std::optional<std::int64_t> fractional_class = {};
  /// The rows of each image. A row without a box is in none.
  std::vector<std::vector<std::int64_t>> images = {};
  /// What was read in a way that the user may not have meant.
  std::vector<std::string> warnings = {};
  std::optional<CocoText> coco = {};
};

BoxFile read_boxes(const std::string& path);

/// Refuses boxes whose columns seem to have been misread, or warns if the file or the user said
/// what they are.
void check_boxes(const std::string& path, BoxFile& file, BoxFormat format, bool is_format_given);

}  // namespace sievelet::cli

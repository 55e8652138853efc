// The text formats of boxes. `name` is the file's, for messages.
#pragma once

#include <array>
#include <cmath>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "box_files.hpp"

namespace sievelet::cli {

BoxFile parse_box_csv(const std::string& name, std::string_view bytes);
BoxFile parse_coco(const std::string& name, std::string_view bytes);

/// Collects boxes as float32, as a detector wrote them.
class BoxList {
 public:
  struct Box {
    std::array<float, 4> coordinates{};
    float score = 0;
    std::string class_name;
    std::vector<std::string> image_names;  ///< such as a video and a frame
  };

  void add(const Box& box);
  /// Holds no box, but counts in the indices.
  void add_empty_row();
  /// Every box has a score and a class.
  [[nodiscard]] BoxFile finish(std::optional<BoxFormat> format) &&;

 private:
  std::vector<float> numbers_;
  std::map<std::string, size_t> classes_;
  std::map<std::string, size_t> images_;
  std::vector<std::vector<std::int64_t>> rows_of_images_;
  std::optional<std::int64_t> fractional_class_;
};

inline bool is_fraction(double number) { return std::abs(number - std::trunc(number)) > 0; }

/// Empty if there is no number, or if it is NaN or too large.
std::optional<float> as_float32(std::optional<double> number);

}  // namespace sievelet::cli

// The text formats of boxes. `name` is the file's, for messages.
#pragma once

#include <array>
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
    std::string image_name;
  };

  void add(const Box& box);
  /// Every box has a score and a class.
  [[nodiscard]] BoxFile finish(std::optional<BoxFormat> format) &&;

 private:
  std::vector<float> numbers_;
  std::map<std::string, size_t> classes_;
  std::map<std::string, size_t> images_;
  std::vector<std::vector<std::int64_t>> rows_of_images_;
};

/// Empty if there is no number, or if it is NaN or too large.
std::optional<float> as_float32(std::optional<double> number);

}  // namespace sievelet::cli

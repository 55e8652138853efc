#include "box_text.hpp"

#include <cmath>

#include "formats/text.hpp"

namespace sievelet::cli {
namespace {

constexpr int64_t width = 6;

/// Numbers the names in the order in which they appear. "3", "03" and "3.0" are one name.
size_t number_of(const std::string& name, std::map<std::string, size_t>& numbers) {
  std::optional<int64_t> whole = formats::parse_integer(name);
  // Beyond 2^53 different numbers would read as one. "1d2" and "1e2" may be hashes.
  const auto real = name.find('.') == std::string::npos ? std::nullopt : formats::parse_real(name);
  if (real && std::abs(*real) < 0x1p53 && *real == std::trunc(*real)) whole = int64_t(*real);
  return numbers.try_emplace(whole ? std::to_string(*whole) : name, numbers.size()).first->second;
}

}  // namespace

void BoxList::add(const Box& box) {
  const size_t image = number_of(box.image_name, images_);
  rows_of_images_.resize(images_.size());
  rows_of_images_[image].push_back(std::ssize(numbers_) / width);
  numbers_.insert(numbers_.end(), box.coordinates.begin(), box.coordinates.end());
  numbers_.push_back(box.score);
  numbers_.push_back(static_cast<float>(number_of(box.class_name, classes_)));
}

BoxFile BoxList::finish(BoxFormat format) && {
  const Array rows =
      Array::copy_of({numbers_.data(), DType::float32, {std::ssize(numbers_) / width, width}});
  return {rows,   rows.slice(1, 0, 4),       rows.select(1, 4), rows.select(1, 5),
          format, std::move(rows_of_images_)};
}

std::optional<float> as_float32(std::optional<double> number) {
  if (!number || (std::isfinite(*number) && std::isinf(float(*number)))) return std::nullopt;
  return float(*number);
}

}  // namespace sievelet::cli

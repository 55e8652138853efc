#include "box_text.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"

namespace sievelet::cli {
namespace {

constexpr int64_t width = 6;  // four coordinates, a score and a class

/// Numbers the names in the order in which they appear. "3", "03" and "3.0" are one name.
size_t number_of(const std::string& name, std::map<std::string, size_t>& numbers) {
  std::optional<int64_t> whole = formats::parse_integer(name);
  // Beyond 2^53 different numbers would read as one. "1d2" and "1e2" may be hashes.
  const auto real = name.find('.') == std::string::npos ? std::nullopt : formats::parse_real(name);
  if (real && std::abs(*real) < 0x1p53 && *real == std::trunc(*real)) whole = int64_t(*real);
  return numbers.try_emplace(whole ? std::to_string(*whole) : name, numbers.size()).first->second;
}

/// "Car" beside "car" is likely a slip, but to a reader of letters "A" is not "a".
void warn_of_lookalikes(const char* kind, const std::map<std::string, size_t>& names,
                        std::vector<std::string>& warnings) {
  std::map<std::string, std::string_view> first_spellings;
  for (const auto& [name, number] : names) {
    const std::string plain = formats::lower_case(name.substr(0, name.find_last_not_of('.') + 1));
    const auto [first, is_new] = first_spellings.emplace(plain, name);
    if (is_new) continue;
    warnings.push_back(join("the ", kind, ' ', in_quotes(first->second), " and ", in_quotes(name),
                            " are kept apart, though they look alike"));
    return;
  }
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

BoxFile BoxList::finish(std::optional<BoxFormat> format) && {
  const Array rows =
      Array::copy_of({numbers_.data(), DType::float32, {std::ssize(numbers_) / width, width}});
  BoxFile file{.storage = rows,
               .boxes = rows.slice(1, 0, 4),
               .scores = rows.select(1, 4),
               .classes = rows.select(1, 5),
               .format = format,
               .images = std::move(rows_of_images_)};
  warn_of_lookalikes("classes", classes_, file.warnings);
  warn_of_lookalikes("images", images_, file.warnings);
  return file;
}

std::optional<float> as_float32(std::optional<double> number) {
  if (!number || std::isnan(*number) || overflows(*number, DType::float32)) return std::nullopt;
  return float(*number);
}

}  // namespace sievelet::cli

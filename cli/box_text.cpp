#include "box_text.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "formats/quoting.hpp"
#include "formats/text.hpp"

namespace sievelet::cli {
namespace {

constexpr int64_t width = 6;  // four coordinates, a score and a class

/// "1d2" and "1e2" may be hashes.
std::optional<double> as_real(const std::string& name) {
  return name.find('.') == std::string::npos ? std::nullopt : formats::parse_real(name);
}

/// "3", "03" and "3.0" are one name.
std::string canonical(const std::string& name) {
  std::optional<int64_t> whole = formats::parse_integer(name);
  // Beyond 2^53 different numbers would read as one.
  const auto real = as_real(name);
  if (real && std::abs(*real) < 0x1p53 && !is_fraction(*real)) whole = int64_t(*real);
  return whole ? std::to_string(*whole) : name;
}

/// Numbers the names in the order in which they appear.
size_t number_of(const std::string& name, std::map<std::string, size_t>& numbers) {
  return numbers.try_emplace(name, numbers.size()).first->second;
}

/// "Car", "car # a remark" or "car" and a NUL beside "car" is likely a slip, but to a reader of
/// letters "A" is not "a".
void warn_of_lookalikes(const char* kind, const std::map<std::string, size_t>& names,
                        std::vector<std::string>& warnings) {
  std::map<std::string, std::string_view> first_spellings;
  for (const auto& [name, number] : names) {
    const size_t end = std::min(name.find_last_not_of('.') + 1, name.find(" #"));
    std::string plain = formats::lower_case(formats::trimmed(name.substr(0, end)));
    std::erase_if(plain, [](unsigned char letter) { return letter <= ' '; });
    const auto [first, is_new] = first_spellings.emplace(plain, name);
    if (is_new) continue;
    warnings.push_back(join("the ", kind, ' ', in_quotes(first->second), " and ", in_quotes(name),
                            " are kept apart, though they look alike"));
    return;
  }
}

}  // namespace

void BoxList::add(const Box& box) {
  const int64_t row = std::ssize(numbers_) / width;
  std::string image_name;
  for (const std::string& part : box.image_names) {
    image_name += (&part == box.image_names.data() ? "" : "\t") + canonical(part);
  }
  const size_t image = number_of(image_name, images_);
  rows_of_images_.resize(images_.size());
  rows_of_images_[image].push_back(row);
  numbers_.insert(numbers_.end(), box.coordinates.begin(), box.coordinates.end());
  numbers_.push_back(box.score);
  numbers_.push_back(static_cast<float>(number_of(canonical(box.class_name), classes_)));
  if (!fractional_class_ && is_fraction(as_real(box.class_name).value_or(0)))
    fractional_class_ = row;
}

void BoxList::add_empty_row() { numbers_.resize(numbers_.size() + width); }

BoxFile BoxList::finish(std::optional<BoxFormat> format) && {
  const Array rows =
      Array::copy_of({numbers_.data(), DType::float32, {std::ssize(numbers_) / width, width}});
  BoxFile file{.storage = rows,
               .boxes = rows.slice(1, 0, 4),
               .scores = rows.select(1, 4),
               .classes = rows.select(1, 5),
               .format = format,
               .fractional_class = fractional_class_,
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

// Signs that a file's columns are not what they were taken for.
#include <algorithm>
#include <cmath>

#include "bench_utils/arrays.hpp"
#include "box_files.hpp"
#include "core/errors.hpp"

namespace sievelet::cli {
namespace {

using Box = std::span<const double, 4>;

bool is_inverted(Box box, BoxFormat format) {
  return format == BoxFormat::xyxy ? box[2] < box[0] || box[3] < box[1] : box[2] < 0 || box[3] < 0;
}

/// YOLO writes a class, then a centre and a size as shares of the image.
bool may_be_yolo(Box box) {
  return box[0] >= 0 && box[0] == std::trunc(box[0]) && box[1] > 0 && box[1] < 1 && box[2] > 0 &&
         box[2] < 1 && box[3] > 0 && box[3] <= 1;
}

}  // namespace

void check_boxes(const std::string& path, BoxFile& file, BoxFormat format, bool is_format_given) {
  const Array numbers = bench_utils::converted(file.boxes, DType::float64, Device::cpu());
  const int64_t count = file.boxes.shape[0];
  std::vector<int64_t> inverted;
  bool is_yolo = count > 0 && !file.has_names;
  // Shares of an image may all start at 0, but then they are no centres.
  bool is_odd_otherwise = format == BoxFormat::cxcywh || file.fractional_class;
  for (int64_t row = 0; row < count; ++row) {
    const Box box = numbers.as<double>().subspan(4 * row).first<4>();
    if (is_inverted(box, format)) inverted.push_back(row);
    is_yolo = is_yolo && may_be_yolo(box);
    is_odd_otherwise = is_odd_otherwise || box[0] > 0 || !inverted.empty();
  }
  if (is_yolo && is_odd_otherwise) {
    fail(path, ": each row seems to start with a class, as YOLO writes them; expected the ",
         "coordinates first, or in a text file a header such as \"class cx cy w h conf\"");
  }
  if (file.fractional_class && file.classes && !file.has_names) {
    fail(path, ": the class of box ", *file.fractional_class,
         " is a fraction, and may be a score; ",
         "expected 4 coordinates, a score and a class, or in a text file a header that gives ",
         "their order");
  }
  if (inverted.empty()) return;
  const std::string found = join(inverted.size(), " of ", count,
                                 " boxes end before they begin, such as box ", inverted[0]);
  if (!is_format_given && !file.has_names) {
    fail(path, ": ", found, ", so these may be sizes and not corners; expected --box-format xywh ",
         "or cxcywh, or xyxy to take them as they are");
  }
  file.warnings.push_back(found);
}

}  // namespace sievelet::cli

#include <vector>

#include "box_text.hpp"
#include "fuzz.hpp"

void sievelet::fuzz::try_file(std::string_view bytes) {
  const std::string name = "boxes";
  for (const auto parse : {cli::parse_box_csv, cli::parse_coco}) {
    cli::BoxFile file;
    if (!accepts(name, [&] { file = parse(name, bytes); })) continue;
    const int64_t count = file.boxes.shape[0];
    require(count * 7 <= std::ssize(bytes), "a box takes at least seven bytes");
    require(Array::copy_of(file.boxes).shape == Shape{count, 4}, "a box has four coordinates");
    std::vector<int> images_of_row(count);
    for (const auto& rows : file.images) {
      for (const int64_t row : rows) ++images_of_row.at(row);
    }
    require(std::ranges::count(images_of_row, 1) == count, "each box is in one image");
  }
}

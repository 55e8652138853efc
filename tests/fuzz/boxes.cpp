#include <vector>

#include "box_text.hpp"
#include "fuzz.hpp"

void sievelet::fuzz::try_file(std::string_view bytes) {
  const std::string name = "boxes";
  for (const auto parse : {cli::parse_box_csv, cli::parse_coco}) {
    cli::BoxFile file;
    if (!accepts(name, [&] { file = parse(name, bytes); })) continue;
    const int64_t count = file.boxes.shape[0];
    require(count * 5 <= std::ssize(bytes), "a row takes at least five bytes");
    require(Array::copy_of(file.boxes).shape == Shape{count, 4}, "a box has four coordinates");
    std::vector<int> images_of_row(count);
    for (const auto& rows : file.images) {
      for (const int64_t row : rows) ++images_of_row.at(row);
    }
    require(std::ranges::all_of(images_of_row, [](int n) { return n <= 1; }),
            "no box is in two images");
  }
}

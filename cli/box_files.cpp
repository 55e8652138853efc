#include "box_files.hpp"

#include <algorithm>
#include <numeric>

#include "bench_utils/arrays.hpp"
#include "box_text.hpp"
#include "core/checks.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "formats/quoting.hpp"

namespace sievelet::cli {
namespace {

BoxFile from_rows(const std::string& path, const Array& rows) {
  if (rows.shape.rank() != 2 || rows.shape[1] < 4 || rows.shape[1] > 6) {
    fail(path, ": has shape ", rows.shape,
         "; expected rows of 4 coordinates, a score and a class, or the first 4 or 5 of those");
  }
  const bool is_real = std::ranges::count(real_types, rows.dtype) > 0;
  const Array reals = is_real ? rows : bench_utils::converted(rows, DType::float64, Device::cpu());
  BoxFile file{reals, reals.slice(1, 0, 4)};
  if (rows.shape[1] > 4) file.scores = reals.select(1, 4);
  auto& all = file.images.emplace_back(rows.shape[0]);
  std::iota(all.begin(), all.end(), 0);
  if (rows.shape[1] <= 5) return file;
  file.classes = reals.select(1, 5);
  const Array column = bench_utils::converted(*file.classes, DType::float64, Device::cpu());
  const auto classes = column.as<double>();
  if (const auto odd = std::ranges::find_if(classes, is_fraction); odd != classes.end()) {
    file.fractional_class = odd - classes.begin();
  }
  return file;
}

}  // namespace

BoxFile read_boxes(const std::string& path) {
  const std::string extension = formats::extension_of(path);
  if (extension == ".npy") return from_rows(path, formats::read_npy(path));
  if (extension == ".json") return parse_coco(path, formats::read_file(path));
  if (extension == ".csv" || extension == ".tsv" || extension == ".txt") {
    return parse_box_csv(path, formats::read_file(path));
  }
  fail(path, ": has extension ", in_quotes(extension),
       "; expected .npy, .csv, .tsv, .txt or .json");
}

}  // namespace sievelet::cli

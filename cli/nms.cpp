#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench_utils/program.hpp"
#include "box_files.hpp"
#include "commands.hpp"
#include "core/checks.hpp"
#include "formats/file.hpp"
#include "formats/npy.hpp"
#include "sievelet/sievelet.hpp"

namespace sievelet::cli {
namespace {

/// Some rows of a host array, on a device.
Array gathered(const View& array, const std::vector<int64_t>& rows, Device device) {
  Shape shape = array.shape;
  shape[0] = std::ssize(rows);
  const Array chosen(array.dtype, shape);
  auto to = chosen.bytes().begin();
  for (const int64_t row : rows) {
    const Array one = Array::copy_of(array.select(0, row));
    to = std::ranges::copy(one.bytes(), to).out;
  }
  return Array::copy_of(chosen, device);
}

std::vector<int64_t> keep_among(const NmsCommand& command, const BoxFile& file,
                                const std::vector<int64_t>& rows, Device device) {
  const Array boxes = gathered(file.boxes, rows, device);
  const Array scores = gathered(*file.scores, rows, device);
  const Array classes = file.classes ? gathered(*file.classes, rows, device) : Array();
  const int64_t most = std::min(std::ssize(rows), command.max_out.value_or(std::ssize(rows)));
  const Array indices(DType::int64, {most}, device);
  const Array count(DType::int64, {}, device);
  const Array workspace(DType::uint8, {int64_t(nms_workspace(device, 1, std::ssize(rows)))},
                        device);
  nms({.device = device, .workspace = workspace.bytes()}, boxes, scores, {indices, count},
      {.iou_threshold = command.iou_threshold,
       .classes = file.classes ? std::optional<View>(classes) : std::nullopt,
       .box_format = *file.format,
       .score_threshold = command.score_threshold,
       .top_k = command.top_k});
  const Array kept = Array::copy_of(indices.slice(0, 0, Array::copy_of(count).as<int64_t>()[0]));
  std::vector<int64_t> sources;
  for (const int64_t index : kept.as<int64_t>()) sources.push_back(rows[index]);
  return sources;
}

void warn(const std::string& path, const BoxFile& file) {
  for (const std::string& text : file.warnings) std::cerr << path << ": warning: " << text << '\n';
}

bool is_json(const std::string& path) { return formats::extension_of(path) == ".json"; }

/// Indices mean nothing without the file that they refer to.
void check_spares_inputs(const NmsCommand& command, const BoxFile& file) {
  if (file.coco && is_json(command.output)) return;
  for (const std::string& input : {command.boxes, command.scores, command.classes}) {
    if (std::error_code absent; std::filesystem::is_regular_file(input, absent) &&
                                std::filesystem::equivalent(input, command.output, absent)) {
      fail("-o is ", command.output, ", which is an input; expected another file for the indices");
    }
  }
}

void write_kept(const std::string& output, const BoxFile& file, std::vector<int64_t>& kept) {
  if (formats::is_npy(output)) {
    return formats::write_npy(output, {kept.data(), DType::int64, {std::ssize(kept)}});
  }
  if (is_json(output)) {
    return formats::write_file(
        output, file.coco ? file.coco->with_only(kept) : nlohmann::json(kept).dump() + '\n');
  }
  std::string lines;
  for (const int64_t index : kept) lines += std::to_string(index) + '\n';
  if (output.empty()) {
    std::cout << lines;
  } else {
    formats::write_file(output, lines);
  }
}

}  // namespace

void NmsCommand::run() const {
  const Device chosen = bench_utils::choose_device(device);
  if (!(iou_threshold >= 0 && iou_threshold <= 1)) {
    fail("--iou is ", iou_threshold, "; expected a share from 0 to 1, such as 0.5");
  }
  if (max_out && *max_out < 0) fail("--max-out is ", *max_out, "; expected 0 or more");
  if (!output.empty()) formats::check_writable(output);
  BoxFile file = read_boxes(boxes);
  const int64_t count = file.boxes.shape[0];
  const auto read_column = [count](const std::string& path, std::optional<View>& column) {
    if (path.empty()) return Array();
    Array values = formats::read_npy(path);
    check_shape(path, values.shape, {count});
    column = values;
    return values;
  };
  const Array own_scores = read_column(scores, file.scores);
  const Array own_classes = read_column(classes, file.classes);
  if (!classes.empty()) file.fractional_class.reset();
  if (!file.scores) {
    warn(boxes, file);
    fail(boxes,
         ": has no scores; expected a fifth column, which a header must name score, or a second "
         "file");
  }
  if (agnostic) file.classes.reset();
  if (box_format) {
    file.format = box_format == "xyxy"   ? BoxFormat::xyxy
                  : box_format == "xywh" ? BoxFormat::xywh
                                         : BoxFormat::cxcywh;
  }
  if (!file.format) {
    fail(boxes, ": the header does not say whether the boxes are corners or have sizes; expected ",
         "names such as x1, y1, x2, y2, or --box-format");
  }
  check_boxes(boxes, file, *file.format, box_format.has_value());
  warn(boxes, file);
  check_spares_inputs(*this, file);

  std::vector<int64_t> kept;
  size_t candidates = 0;
  for (const auto& rows : file.images) {
    std::ranges::copy(keep_among(*this, file, rows, chosen), std::back_inserter(kept));
    candidates += rows.size();
  }
  write_kept(output, file, kept);
  std::cerr << "kept " << kept.size() << " of " << candidates << " boxes, on " << chosen << '\n';
}

}  // namespace sievelet::cli

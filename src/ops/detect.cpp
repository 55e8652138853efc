#include <algorithm>
#include <utility>

#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/nms_call.hpp"

namespace sievelet {
namespace {

void check_scores(const View& scores) {
  if (scores.shape.rank() < 2) {
    fail("scores has shape ", scores.shape, "; expected [..., n, classes]");
  }
}

void check_rotated(const DetectOptions& options) {
  if (!options.angles) {
    if (options.rotated.overlap == Overlap::polygon && options.rotated.greedy) return;
    fail("overlap or greedy is given without angles; expected them only for rotated boxes");
  }
  if (options.anchors || options.image_sizes || options.image_size) {
    fail("angles are given with anchors or image_sizes; expected rotated boxes to be decoded ",
         "already, and not to be clipped");
  }
  if (options.box_format != BoxFormat::cxcywh) fail("angles are given; expected box_format cxcywh");
}

}  // namespace

void NmsCall::set_classes(std::span<const int64_t> classes, int64_t class_count) {
  const int64_t last = std::min<int64_t>(class_count - 1, NmsJob::max_listed_class);
  job_.filters_classes = true;
  for (const int64_t label : classes) {
    if (label < 0 || label > last) fail("classes holds ", label, "; expected 0 to ", last);
    job_.listed_classes[label / 32] |= 1U << label % 32;
  }
}

void NmsCall::set_selection(const DetectOptions& options) {
  if (options.top_k_per_class && !options.multi_label) {
    fail("top_k_per_class is given without multi_label; expected both");
  }
  job_.activation = options.activation;
  job_.multi_label = options.multi_label;
  job_.by_class = !options.agnostic && job_.class_count > 1;
  set_levels(options);
  set_thresholds(options.iou_threshold, options.score_threshold, options.top_k);
  if (options.angles) set_rotated(options.rotated);
}

void NmsCall::set_levels(const DetectOptions& options) {
  job_.lists_by_class = options.top_k_per_class;
  if (options.levels.empty()) return;
  if (options.top_k_per_class) fail("levels and top_k_per_class are both given; expected one");
  if (options.levels.size() > NmsJob::max_levels) {
    fail("levels has ", options.levels.size(), " entries; the limit is ", NmsJob::max_levels);
  }
  int64_t end = 0;
  job_.level_count = 0;
  for (const int64_t boxes : options.levels) {
    if (boxes < 0 || boxes > max_candidates) {
      fail("levels holds ", boxes, "; expected each level's number of boxes");
    }
    end += boxes;
    job_.level_ends[job_.level_count++] = static_cast<int32_t>(end);
  }
  if (end != job_.box_count) {
    fail("levels add up to ", end, "; expected the number of boxes, ", job_.box_count);
  }
  job_.by_level = !options.across_levels;
}

NmsCall NmsCall::for_detect(const View& boxes, const View& scores, const DetectOptions& options) {
  check_scores(scores);
  const int64_t count = scores.shape[-2];
  const int64_t classes = scores.shape[-1];
  NmsCall call(leading(scores.shape, -2), count, classes, scores.device);
  NmsJob& job = call.job_;
  call.read_from(NmsJob::scores, "scores", scores, float_types, {count, classes});
  if (boxes.shape.rank() > scores.shape.rank()) {
    call.read_from(NmsJob::boxes, "boxes", boxes, float_types, {count, classes, 4});
  } else if (boxes.shape.rank() > 0 && boxes.shape[-1] == 4 * classes) {
    // A box head's classes lie side by side.
    call.read_from(NmsJob::boxes, "boxes", boxes, float_types, {count, 4 * classes});
    int64_t* strides = job.fields[NmsJob::boxes].strides;
    strides[2] = std::exchange(strides[1], 4 * strides[1]);
  } else {
    call.read_from(NmsJob::boxes, "boxes", boxes, float_types, {count, 4});
    int64_t* strides = job.fields[NmsJob::boxes].strides;
    strides[2] = std::exchange(strides[1], 0);
  }
  if (options.anchors) {
    call.read_from(NmsJob::anchors, "anchors", *options.anchors, float_types, {count, 4});
  }
  if (options.objectness) {
    call.read_from(NmsJob::objectness, "objectness", *options.objectness, float_types, {count});
  }
  if (options.counts) call.read_from(NmsJob::counts, "counts", *options.counts, index_types, {});
  if (options.image_sizes) {
    call.read_from(NmsJob::image_sizes, "image_sizes", *options.image_sizes,
                   {DType::float32, DType::float64, DType::int32, DType::int64}, {2});
  } else if (options.image_size) {
    std::ranges::copy(*options.image_size, job.image_size);
  }
  for (const float weight : options.box_weights) {
    if (!(weight > 0)) fail("box_weights holds ", weight, "; expected positive numbers");
  }
  if (options.background && (*options.background < 0 || *options.background >= classes)) {
    fail("background is ", *options.background, "; expected a class from 0 to ", classes - 1);
  }
  std::ranges::copy(options.box_weights, job.box_weights);
  job.box_format = options.box_format;
  job.has_background = options.background.has_value();
  job.background = options.background.value_or(0);
  job.clips = options.image_sizes || options.image_size;
  job.drops_small = options.min_size.has_value();
  job.min_size = options.min_size.value_or(0);
  if (options.classes) call.set_classes(*options.classes, classes);
  if (options.class_thresholds) {
    call.read_from(NmsJob::class_thresholds, "score_threshold", *options.class_thresholds,
                   real_types, {classes});
  }
  check_rotated(options);
  if (options.angles)
    call.read_from(NmsJob::angles, "angles", *options.angles, float_types, {count});
  call.set_selection(options);
  return call;
}

void NmsCall::write_to(const Detections& detections) {
  write_to(Kept{detections.indices, detections.count});
  const int64_t max_out = job_.max_out;
  write_to(NmsJob::out_boxes, "the result's boxes", detections.boxes, DType::float32,
           {max_out, job_.is_rotated ? 5 : 4});
  write_to(NmsJob::out_scores, "the result's scores", detections.scores, DType::float32, {max_out});
  write_to(NmsJob::out_classes, "the result's classes", detections.classes, DType::int64,
           {max_out});
}

void detect(const Context& context, const View& boxes, const View& scores,
            const Detections& detections, const DetectOptions& options) {
  NmsCall call = NmsCall::for_detect(boxes, scores, options);
  call.write_to(detections);
  call.run(context);
}

std::size_t detect_workspace(const View& scores, const DetectOptions& options) {
  check_scores(scores);
  const Shape images = leading(scores.shape, -2);
  const DeviceFacts& device = facts_of(scores.device);
  if (!options.top_k) {
    const int64_t labels = options.multi_label ? scores.shape[-1] : 1;
    return most_nms_bytes(device, images.elements(), scores.shape[-2], labels) + Regions::alignment;
  }
  NmsCall call(images, scores.shape[-2], scores.shape[-1], scores.device);
  // The levels that are given may be those of a smaller call; only their number matters.
  std::array<int64_t, NmsJob::max_levels + 1> levels = {call.job_.box_count};
  DetectOptions largest = options;
  largest.levels = std::span(levels).first(std::min(options.levels.size(), levels.size()));
  call.set_selection(largest);
  return most_nms_bytes(device, call.job_) + Regions::alignment;
}

}  // namespace sievelet

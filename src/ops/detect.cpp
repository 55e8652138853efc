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

}  // namespace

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
  job.activation = options.activation;
  job.has_background = options.background.has_value();
  job.background = options.background.value_or(0);
  job.multi_label = options.multi_label;
  job.clips = options.image_sizes || options.image_size;
  job.drops_small = options.min_size.has_value();
  job.min_size = options.min_size.value_or(0);
  job.by_class = !options.agnostic && classes > 1;
  if (options.top_k_per_class && !options.multi_label) {
    fail("top_k_per_class is given without multi_label; expected both");
  }
  call.set_levels(options);
  call.set_thresholds(options.iou_threshold, options.score_threshold, options.top_k);
  return call;
}

void NmsCall::write_to(const Detections& detections) {
  write_to(Kept{detections.indices, detections.count});
  const int64_t max_out = job_.max_out;
  write_to(NmsJob::out_boxes, "the result's boxes", detections.boxes, DType::float32, {max_out, 4});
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
  return most_nms_bytes(facts_of(scores.device), leading(scores.shape, -2).elements(),
                        scores.shape[-2], options.multi_label ? scores.shape[-1] : 1) +
         Regions::alignment;
}

}  // namespace sievelet

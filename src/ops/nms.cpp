// torchvision's dialect, rotated boxes, and Soft-NMS.
#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/nms_call.hpp"

namespace sievelet {

NmsCall NmsCall::for_nms(const View& boxes, const View& scores, const NmsOptions& options) {
  if (boxes.shape.rank() < 2 || boxes.shape[-1] != 4) {
    fail("boxes has shape ", boxes.shape, "; expected [..., n, 4]");
  }
  const int64_t count = boxes.shape[-2];
  const auto images = scores.shape.rank() > 0 && scores.shape[-1] == count
                          ? broadcast(leading(boxes.shape, -2), leading(scores.shape, -1))
                          : std::nullopt;
  if (!images) {
    fail("scores has shape ", scores.shape, "; expected ", leading(boxes.shape, -1),
         " for boxes of shape ", boxes.shape);
  }
  NmsCall call(*images, count, 1, boxes.device);
  call.read_from(NmsJob::boxes, "boxes", with_new_axis(boxes, boxes.shape.rank() - 1), real_types,
                 {count, 1, 4});
  call.read_from(NmsJob::scores, "scores", scores, real_types, {count});
  if (options.classes) {
    call.read_from(NmsJob::classes, "classes", *options.classes,
                   {DType::int64, DType::int32, DType::int8, DType::uint8, DType::float32,
                    DType::float16, DType::bfloat16, DType::float64},
                   {count});
    call.job_.by_class = true;
  }
  if (options.counts) call.read_from(NmsJob::counts, "counts", *options.counts, index_types, {});
  call.job_.box_format = options.box_format;
  call.set_thresholds(options.iou_threshold, options.score_threshold, options.top_k);
  call.job_.is_plain = options.box_format == BoxFormat::xyxy && !options.counts &&
                       !options.score_threshold && !call.job_.cuts();
  return call;
}

NmsCall NmsCall::for_rotated(const View& boxes, const View& scores, const NmsOptions& options,
                             const RotatedOptions& rotated) {
  if (boxes.shape.rank() < 2 || boxes.shape[-1] != 5) {
    fail("boxes has shape ", boxes.shape, "; expected [..., n, 5]");
  }
  NmsCall call = for_nms(boxes.slice(-1, 0, 4), scores, options);
  call.read_from(NmsJob::angles, "boxes", boxes.slice(-1, 4, 5), real_types, {boxes.shape[-2], 1});
  call.set_rotated(rotated);
  return call;
}

NmsCall NmsCall::for_soft_nms(const View& boxes, const View& scores,
                              const SoftNmsOptions& options) {
  if (!(static_cast<float>(options.sigma) > 0)) {
    fail("sigma is ", options.sigma, "; expected a positive number");
  }
  NmsCall call = for_nms(boxes, scores, options.nms);
  call.job_.soft = true;
  call.job_.decay = options.decay;
  call.job_.sigma = static_cast<float>(options.sigma);
  return call;
}

void nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
         const NmsOptions& options) {
  NmsCall call = NmsCall::for_nms(boxes, scores, options);
  call.write_to(kept);
  call.run(context);
}

void nms_rotated(const Context& context, const View& boxes, const View& scores, const Kept& kept,
                 const NmsOptions& options, const RotatedOptions& rotated) {
  NmsCall call = NmsCall::for_rotated(boxes, scores, options, rotated);
  call.write_to(kept);
  call.run(context);
}

void soft_nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
              const View& new_scores, const SoftNmsOptions& options) {
  NmsCall call = NmsCall::for_soft_nms(boxes, scores, options);
  call.write_to(kept);
  call.write_to(NmsJob::out_scores, "new_scores", new_scores, DType::float32,
                {kept.indices.shape[-1]});
  call.run(context);
}

std::size_t nms_workspace(Device device, std::int64_t images, std::int64_t boxes) {
  if (boxes < 0 || boxes > max_candidates)
    fail("boxes is ", boxes, "; expected 0 to ", max_candidates);
  return most_nms_bytes(facts_of(device), images, boxes, 1) + Regions::alignment;
}

}  // namespace sievelet

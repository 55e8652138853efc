// ONNX's dialect: each batch and class is an image of its own, and a second kernel lists them all.
#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/active_backend.hpp"
#include "ops/nms_call.hpp"

namespace sievelet {
namespace {

/// The padded results for each batch and class, then the engine's scratch.
struct Room {
  Regions regions;
  size_t indices;
  size_t counts;
  size_t engine;

  Room(int64_t lists, int64_t max_out, size_t engine_bytes)
      : indices(regions.reserve(lists * max_out, sizeof(int64_t))),
        counts(regions.reserve(lists, sizeof(int64_t))),
        engine(regions.reserve(1, engine_bytes)) {}
};

int64_t kept_per_class(const View& scores, const OnnxNmsOptions& options) {
  if (scores.shape.rank() != 3) {
    fail("scores has shape ", scores.shape, "; expected [batch, classes, n]");
  }
  return std::clamp<int64_t>(options.max_output_boxes_per_class, 0, scores.shape[2]);
}

}  // namespace

NmsCall NmsCall::for_onnx_nms(const View& boxes, const View& scores,
                              const OnnxNmsOptions& options) {
  const int64_t max_out = kept_per_class(scores, options);
  check_shape("boxes", boxes.shape, {scores.shape[0], scores.shape[2], 4});
  if (!(options.iou_threshold >= 0 && options.iou_threshold <= 1)) {
    fail("iou_threshold is ", options.iou_threshold, "; expected 0 to 1");
  }
  NmsCall call =
      for_nms(with_new_axis(boxes, 1), scores,
              {.iou_threshold = options.iou_threshold,
               .box_format = options.center_point_box ? BoxFormat::cxcywh : BoxFormat::xyxy,
               .score_threshold = options.score_threshold});
  call.job_.dialect = Dialect::onnx;
  call.limit(max_out);
  return call;
}

void onnx_nms(const Context& context, const View& boxes, const View& scores, const Kept& kept,
              const OnnxNmsOptions& options) {
  NmsCall call = NmsCall::for_onnx_nms(boxes, scores, options);
  const int64_t max_out = kept_per_class(scores, options);
  const int64_t lists = call.images().elements();
  check_output("indices", kept.indices, {DType::int64}, context.device, {lists * max_out, 3});
  check_output("count", kept.count, {DType::int64}, context.device, {});
  const Room room(lists, max_out, call.workspace_bytes());
  std::byte* base = room.regions.base_in(context.workspace);
  call.write_to(
      Kept{{base + room.indices, DType::int64, appended(call.images(), {max_out}), boxes.device},
           {base + room.counts, DType::int64, call.images(), boxes.device}});
  call.run({context.device, context.stream, {base + room.engine, call.workspace_bytes()}});
  ActiveBackend(context)->list_selections(
      context,
      {array_at<int64_t>(base, room.indices), array_at<int64_t>(base, room.counts),
       static_cast<int32_t>(lists), static_cast<int32_t>(scores.shape[1]),
       static_cast<int32_t>(max_out), static_cast<int64_t*>(kept.indices.data),
       kept.indices.strides[0], kept.indices.strides[1], static_cast<int64_t*>(kept.count.data)});
}

std::size_t onnx_nms_workspace(const View& scores, const OnnxNmsOptions& options) {
  const int64_t max_out = kept_per_class(scores, options);
  const int64_t lists = leading(scores.shape, 2).elements();
  return Room(lists, max_out, nms_workspace(scores.device, lists, scores.shape[2]))
      .regions.workspace_bytes();
}

}  // namespace sievelet

#include "ops/nms_call.hpp"

#include <cmath>

#include "core/views.hpp"
#include "core/workspace.hpp"
#include "ops/active_backend.hpp"

namespace sievelet {

int64_t results_in(const char* name, const View& view) {
  if (view.shape.rank() == 0) fail(name, " has shape []; expected [..., max_out]");
  return view.shape[-1];
}

NmsCall::NmsCall(const Shape& images, int64_t boxes, int64_t classes, Device device)
    : images_(images), device_(device) {
  if (Shape{boxes, std::max<int64_t>(classes, 1)}.elements() > max_candidates) {
    fail("an image has ", boxes, " boxes", classes > 1 ? join(" of ", classes, " classes") : "",
         "; the limit is ", max_candidates, " scores");
  }
  if (images.elements() > max_extent) {
    fail("the leading axes are ", images, "; the limit is ", max_extent, " images");
  }
  job_.images = static_cast<int32_t>(images.elements());
  job_.image_rank = job_.images == 0 ? 0 : images.rank();
  for (int axis = 0; axis < job_.image_rank; ++axis) {
    job_.image_extents[axis] = static_cast<int32_t>(images[axis]);
  }
  job_.box_count = static_cast<int32_t>(classes == 0 ? 0 : boxes);
  job_.class_count = static_cast<int32_t>(std::clamp<int64_t>(classes, 1, max_candidates));
}

Shape NmsCall::whole(const Shape& each) const {
  Shape shape = images_;
  for (const int64_t extent : each) shape.push_back(extent);
  return shape;
}

void NmsCall::bind(NmsJob::Name field, const View& view, const Shape& each) {
  const View wide = broadcast_to(view, whole(each));
  Field& bound = job_.fields[field];
  bound = {.data = view.data, .dtype = view.dtype};
  for (int axis = 0; axis < wide.shape.rank(); ++axis) {
    const int inner = axis - images_.rank();
    (inner < 0 ? bound.image_strides[axis] : bound.strides[inner]) = wide.strides[axis];
  }
}

void NmsCall::read_from(NmsJob::Name field, const char* name, const View& view, DTypes allowed,
                        const Shape& each) {
  check_array(name, view, allowed, device_);
  bool fits = view.shape.rank() >= each.rank() && broadcast(view.shape, whole(each)) == whole(each);
  for (int axis = -each.rank(); fits && axis < 0; ++axis) fits = view.shape[axis] == each[axis];
  if (!fits) check_shape(name, view.shape, whole(each));
  bind(field, view, each);
}

void NmsCall::set_thresholds(double iou_threshold, std::optional<double> score_threshold,
                             std::optional<int64_t> top_k) {
  if (std::isnan(iou_threshold)) fail("iou_threshold is nan; expected a number");
  if (score_threshold && std::isnan(*score_threshold))
    fail("score_threshold is nan; expected a number");
  if (top_k && *top_k < 0) fail("top_k is ", *top_k, "; expected 0 or more");
  auto rounded = static_cast<float>(iou_threshold);
  if (rounded > iou_threshold) rounded = std::nextafter(rounded, -infinity);
  job_.iou_threshold = job_.is_double() ? iou_threshold : rounded;
  job_.filters_scores = score_threshold.has_value();
  job_.score_threshold = score_threshold.value_or(0);
  job_.top_k = static_cast<int32_t>(std::min<int64_t>(top_k.value_or(INT32_MAX), INT32_MAX));
  job_.limit_lists();
}

void NmsCall::set_rotated(const RotatedOptions& options) {
  job_.is_rotated = true;
  job_.greedy = options.greedy;
  job_.rotated = {options.overlap, static_cast<float>(job_.iou_threshold),
                  static_cast<float>(rotated::distance_for_probiou(job_.iou_threshold))};
}

int64_t NmsCall::most_kept() const { return job_.selected(); }

void NmsCall::limit(int64_t max_out) {
  if (max_out < 0 || max_out > max_candidates) {
    fail("max_out is ", max_out, "; expected 0 to ", max_candidates);
  }
  job_.max_out = static_cast<int32_t>(max_out);
}

void NmsCall::write_to(NmsJob::Name field, const char* name, const View& view, DType dtype,
                       const Shape& each) {
  check_output(name, view, {dtype}, device_, whole(each));
  bind(field, view, each);
}

void NmsCall::write_to(const Kept& kept) {
  limit(results_in("indices", kept.indices));
  write_to(NmsJob::out_indices, "indices", kept.indices, DType::int64, {job_.max_out});
  write_to(NmsJob::out_count, "count", kept.count, DType::int64, {});
}

size_t NmsCall::workspace_bytes(PlannedStream stream) const {
  if (stream && plan_nms(facts_of(device_, stream), job_).is_small) return 0;
  return plan_general_nms(facts_of(device_), job_).bytes() + Regions::alignment;
}

void NmsCall::run(const Context& context) const {
  if (context.device != device_) {
    fail("the boxes are on ", device_, "; expected them on the context's device, ", context.device);
  }
  const NmsPlan plan = plan_nms(facts_of(device_, context.stream), job_);
  Regions regions;
  regions.reserve(1, plan.bytes());
  std::byte* scratch = plan.is_small ? nullptr : regions.base_in(context.workspace);
  if (job_.images > 0) ActiveBackend(context)->suppress(context, job_, plan, scratch);
}

std::string NmsCall::explain(PlannedStream stream) const {
  const NmsPlan plan = plan_nms(facts_of(device_, stream), job_);
  return join(
      "nms: ", job_.images, " x ", job_.candidates(), " candidates, on ", device_, "\nkernel: ",
      plan.is_small ? join("one launch, 1 x ", plan.team_size, " blocks, in shared memory")
      : device_.is_cuda()
          ? join("one launch, ", plan.teams, " x ", plan.team_size, " blocks",
                 plan.clustered ? " in clusters" : "", ", in waves of ", plan.team_size * nms_group)
          : "threads share the images, or the classes of a few",
      "\nworkspace: ", workspace_bytes(), " bytes\n");
}

}  // namespace sievelet

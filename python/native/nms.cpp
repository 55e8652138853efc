// Every dialect of NMS, and `detect`.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "core/views.hpp"
#include "device/gpu.hpp"
#include "ops/nms_call.hpp"

namespace sievelet::python {
namespace {

using Count = std::optional<int64_t>;

/// A count that the host waits for, to size a result.
class HostCount {
 public:
  explicit HostCount(Device device)
      : device_(device), word_(device.is_cuda() ? gpu::mapped_word() : &local_) {
    *word_ = -1;
  }

  [[nodiscard]] View view() const { return {word_, DType::int64, {}, device_}; }

  [[nodiscard]] int64_t wait(const Context& context) const {
    return device_.is_cuda() ? gpu::wait_for_count(context) : local_;
  }

 private:
  Device device_;
  int64_t local_ = 0;
  int64_t* word_;
};

void run(Call& call, const NmsCall& engine, Device device) {
  const Context context = call.context(device, engine.workspace_bytes());
  const WithoutGil without_gil;
  engine.run(context);
}

/// Allocates a result for each image, with `each` as its last axes.
Call::Result allocate(Call& call, const NmsCall& engine, Device device, DType dtype,
                      std::initializer_list<int64_t> each) {
  return call.allocate(device, dtype, appended(engine.images(), each));
}

int64_t limit(NmsCall& engine, Count max_out) {
  const int64_t results = max_out.value_or(engine.most_kept());
  engine.limit(results);
  return results;
}

nb::tuple nms_sized(nb::handle framework, nb::handle boxes, nb::handle scores, nb::handle classes,
                    double iou_threshold) {
  Call call(framework);
  const View corners = call.view("boxes", boxes);
  if (corners.shape.rank() != 2) fail("boxes has shape ", corners.shape, "; expected [n, 4]");
  const View ranks = call.view("scores", scores);
  check_shape("scores", ranks.shape, {corners.shape[0]});
  const auto groups = call.optional_view("idxs", classes);
  if (groups) check_shape("idxs", groups->shape, ranks.shape);
  NmsCall engine = NmsCall::for_nms(corners, ranks, {iou_threshold, groups});
  const auto indices = call.allocate(corners.device, DType::int64, ranks.shape);
  HostCount count(corners.device);
  engine.write_to(Kept{indices.view, count.view()});
  const Context context = call.context(corners.device, engine.workspace_bytes());
  const int64_t kept = without_gil([&] {
    engine.run(context);
    return count.wait(context);
  });
  return nb::make_tuple(indices.array, kept);
}

/// With a decay it is Soft-NMS, and the new scores come last.
nb::tuple nms_padded(nb::handle framework, nb::handle boxes, nb::handle scores,
                     double iou_threshold, nb::handle classes, nb::handle counts,
                     BoxFormat box_format, std::optional<double> score_threshold, Count top_k,
                     Count max_out, std::optional<Decay> decay, double sigma) {
  Call call(framework);
  const View corners = call.view("boxes", boxes);
  const View ranks = call.view("scores", scores);
  const NmsOptions options{iou_threshold,
                           call.optional_view("classes", classes),
                           call.optional_view("counts", counts),
                           box_format,
                           score_threshold,
                           top_k};
  NmsCall engine = decay ? NmsCall::for_soft_nms(corners, ranks, {options, *decay, sigma})
                         : NmsCall::for_nms(corners, ranks, options);
  const int64_t results = limit(engine, max_out);
  const auto indices = allocate(call, engine, corners.device, DType::int64, {results});
  const auto count = allocate(call, engine, corners.device, DType::int64, {});
  engine.write_to(Kept{indices.view, count.view});
  Call::Result decayed{nb::none(), {}};
  if (decay) {
    decayed = allocate(call, engine, corners.device, DType::float32, {results});
    engine.write_to(NmsJob::out_scores, "new_scores", decayed.view, DType::float32, {results});
  }
  run(call, engine, corners.device);
  return nb::make_tuple(indices.array, count.array, decayed.array);
}

std::string explain_nms(nb::handle framework, nb::handle boxes, nb::handle scores, Count top_k,
                        Count max_out) {
  Call call(framework);
  const View corners = call.view("boxes", boxes);
  NmsCall engine = NmsCall::for_nms(corners, call.view("scores", scores), {.top_k = top_k});
  limit(engine, max_out);
  return engine.explain(call.stream(corners.device));
}

nb::tuple mxnet_nms(nb::handle framework, nb::handle data, const BoxNmsOptions& options,
                    bool wants_sources) {
  Call call(framework);
  const View rows = call.view("data", data);
  const size_t bytes = NmsCall::for_box_nms(rows, options).workspace_bytes();
  const auto out = call.allocate(rows.device, rows.dtype, rows.shape);
  Call::Result sources{nb::none(), {}};
  if (wants_sources) sources = call.allocate(rows.device, DType::int64, leading(rows.shape, -1));
  const Context context = call.context(rows.device, bytes);
  without_gil([&] {
    box_nms(context, rows, out.view, options,
            wants_sources ? std::optional(sources.view) : std::nullopt);
  });
  return nb::make_tuple(out.array, sources.array);
}

nb::tuple onnx_sized(nb::handle framework, nb::handle boxes, nb::handle scores, int64_t per_class,
                     float iou_threshold, std::optional<float> score_threshold, bool centres) {
  Call call(framework);
  const View corners = call.view("boxes", boxes);
  const View ranks = call.view("scores", scores);
  const OnnxNmsOptions options{per_class, iou_threshold, score_threshold, centres};
  const NmsCall engine = NmsCall::for_onnx_nms(corners, ranks, options);
  const int64_t most =
      engine.images().elements() * std::clamp<int64_t>(per_class, 0, ranks.shape[2]);
  const auto selected = call.allocate(corners.device, DType::int64, {most, 3});
  HostCount count(corners.device);
  const Context context = call.context(corners.device, onnx_nms_workspace(ranks, options));
  const int64_t kept = without_gil([&] {
    onnx_nms(context, corners, ranks, {selected.view, count.view()}, options);
    return count.wait(context);
  });
  return nb::make_tuple(selected.array, kept);
}

/// `options` lacks the arrays, which come beside it.
nb::tuple detect_objects(nb::handle framework, nb::handle boxes, nb::handle scores,
                         nb::handle anchors, nb::handle objectness, nb::handle counts,
                         nb::handle image_sizes, const std::vector<int64_t>& levels,
                         DetectOptions options, Count max_out) {
  Call call(framework);
  View corners = call.view("boxes", boxes);
  View ranks = scores.is_none() ? corners : call.view("scores", scores);
  if (scores.is_none()) {
    if (corners.shape.rank() < 2 || corners.shape[-2] < 5) {
      fail("boxes has shape ", corners.shape, "; expected [..., 4 + classes, n] without scores");
    }
    ranks = corners.slice(-2, 4, corners.shape[-2]).transposed();
    corners = corners.slice(-2, 0, 4).transposed();
  }
  options.anchors = call.optional_view("anchors", anchors);
  options.objectness = call.optional_view("objectness", objectness);
  options.counts = call.optional_view("counts", counts);
  options.image_sizes = call.optional_view("image_sizes", image_sizes);
  options.levels = levels;
  NmsCall engine = NmsCall::for_detect(corners, ranks, options);
  const int64_t results = limit(engine, max_out);
  const auto found = allocate(call, engine, ranks.device, DType::float32, {results, 4});
  const auto found_scores = allocate(call, engine, ranks.device, DType::float32, {results});
  const auto classes = allocate(call, engine, ranks.device, DType::int64, {results});
  const auto indices = allocate(call, engine, ranks.device, DType::int64, {results});
  const auto count = allocate(call, engine, ranks.device, DType::int64, {});
  engine.write_to(
      Detections{found.view, found_scores.view, classes.view, indices.view, count.view});
  run(call, engine, ranks.device);
  return nb::make_tuple(found.array, found_scores.array, classes.array, indices.array, count.array);
}

}  // namespace

void bind_nms(nb::module_& module) {
  nb::enum_<BoxFormat>(module, "BoxFormat")
      .value("xyxy", BoxFormat::xyxy)
      .value("xywh", BoxFormat::xywh)
      .value("cxcywh", BoxFormat::cxcywh);
  nb::enum_<Decay>(module, "Decay")
      .value("linear", Decay::linear)
      .value("gaussian", Decay::gaussian);
  nb::enum_<ScoreActivation>(module, "ScoreActivation")
      .value("none", ScoreActivation::none)
      .value("sigmoid", ScoreActivation::sigmoid)
      .value("softmax", ScoreActivation::softmax);
  nb::class_<BoxNmsOptions>(module, "BoxNmsOptions")
      .def(nb::init<float, float, int64_t, int, int, int, int, bool, BoxFormat, BoxFormat>());
  nb::class_<DetectOptions>(module, "DetectOptions")
      .def(nb::init<>())
      .def_rw("box_weights", &DetectOptions::box_weights)
      .def_rw("box_format", &DetectOptions::box_format)
      .def_rw("activation", &DetectOptions::activation)
      .def_rw("background", &DetectOptions::background)
      .def_rw("multi_label", &DetectOptions::multi_label)
      .def_rw("score_threshold", &DetectOptions::score_threshold)
      .def_rw("across_levels", &DetectOptions::across_levels)
      .def_rw("top_k", &DetectOptions::top_k)
      .def_rw("top_k_per_class", &DetectOptions::top_k_per_class)
      .def_rw("image_size", &DetectOptions::image_size)
      .def_rw("min_size", &DetectOptions::min_size)
      .def_rw("agnostic", &DetectOptions::agnostic)
      .def_rw("iou_threshold", &DetectOptions::iou_threshold);

  const auto any = nb::arg().none();
  module.def("nms", nms_sized, any, any, any, any, any);
  module.def("nms_padded", nms_padded, any, any, any, any, any, any, any, any, any, any, any, any);
  module.def("explain_nms", explain_nms, any, any, any, any, any);
  module.def("box_nms", mxnet_nms, any, any, any, any);
  module.def("onnx_nms", onnx_sized, any, any, any, any, any, any, any);
  module.def("detect", detect_objects, any, any, any, any, any, any, any, any, any, any);
}

}  // namespace sievelet::python

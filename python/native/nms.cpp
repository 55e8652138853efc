// Every dialect of NMS, `detect` and `roi_align`.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "core/views.hpp"
#include "device/gpu.hpp"
#include "ops/nms_call.hpp"
#include "sievelet/roi_align.hpp"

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

Context context_for(Call& call, const NmsCall& engine, Device device) {
  return call.context(device, engine.workspace_bytes(call.stream(device)));
}

void run(Call& call, const NmsCall& engine, Device device) {
  const Context context = context_for(call, engine, device);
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

/// With an overlap the boxes are rotated.
nb::tuple nms_sized(nb::handle framework, nb::handle boxes, nb::handle scores, nb::handle classes,
                    double iou_threshold, std::optional<Overlap> overlap, bool greedy) {
  Call call(framework);
  const View corners = call.view("boxes", boxes);
  if (corners.shape.rank() != 2) {
    fail("boxes has shape ", corners.shape, "; expected [n, ", overlap ? 5 : 4, "]");
  }
  const View ranks = call.view("scores", scores);
  check_shape("scores", ranks.shape, {corners.shape[0]});
  const auto groups = call.optional_view(overlap ? "classes" : "idxs", classes);
  if (groups) check_shape(overlap ? "classes" : "idxs", groups->shape, ranks.shape);
  NmsCall engine =
      overlap ? NmsCall::for_rotated(corners, ranks, {iou_threshold, groups}, {*overlap, greedy})
              : NmsCall::for_nms(corners, ranks, {iou_threshold, groups});
  const auto indices = call.allocate(corners.device, DType::int64, ranks.shape);
  HostCount count(corners.device);
  engine.write_to(Kept{indices.view, count.view()});
  const Context context = context_for(call, engine, corners.device);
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

/// The boxes and scores in YOLO's `[..., 4 + classes + others, n]`.
std::pair<View, View> split_head(const View& head, Count classes) {
  if (classes && *classes < 1) fail("num_classes is ", *classes, "; expected 1 or more");
  if (head.shape.rank() < 2 || head.shape[-2] - 4 < classes.value_or(1)) {
    fail("boxes has shape ", head.shape, "; expected [..., 4 + ",
         classes ? join(*classes, " or more") : "classes", ", n] without scores");
  }
  const int64_t end = classes ? 4 + *classes : head.shape[-2];
  return {head.slice(-2, 0, 4).transposed(), head.slice(-2, 4, end).transposed()};
}

/// `options` lacks the arrays and the lists, which come beside it.
nb::tuple detect_objects(nb::handle framework, nb::handle boxes, nb::handle scores,
                         nb::handle anchors, nb::handle objectness, nb::handle counts,
                         nb::handle image_sizes, nb::handle class_thresholds, nb::handle angles,
                         const std::vector<int64_t>& levels,
                         const std::optional<std::vector<int64_t>>& kept_classes, Count num_classes,
                         DetectOptions options, Count max_out) {
  Call call(framework);
  const View first = call.view("boxes", boxes);
  const auto [corners, ranks] = scores.is_none() ? split_head(first, num_classes)
                                                 : std::pair(first, call.view("scores", scores));
  if (num_classes && ranks.shape.rank() > 0 && ranks.shape[-1] != *num_classes) {
    fail("scores has shape ", ranks.shape, "; expected num_classes, ", *num_classes,
         ", as the last axis");
  }
  if (kept_classes) options.classes = *kept_classes;
  options.class_thresholds = call.optional_view("score_threshold", class_thresholds);
  options.angles = call.optional_view("angles", angles);
  options.anchors = call.optional_view("anchors", anchors);
  options.objectness = call.optional_view("objectness", objectness);
  options.counts = call.optional_view("counts", counts);
  options.image_sizes = call.optional_view("image_sizes", image_sizes);
  options.levels = levels;
  NmsCall engine = NmsCall::for_detect(corners, ranks, options);
  const int64_t results = limit(engine, max_out);
  const auto found =
      allocate(call, engine, ranks.device, DType::float32, {results, options.angles ? 5 : 4});
  const auto found_scores = allocate(call, engine, ranks.device, DType::float32, {results});
  const auto classes = allocate(call, engine, ranks.device, DType::int64, {results});
  const auto indices = allocate(call, engine, ranks.device, DType::int64, {results});
  const auto count = allocate(call, engine, ranks.device, DType::int64, {});
  engine.write_to(
      Detections{found.view, found_scores.view, classes.view, indices.view, count.view});
  run(call, engine, ranks.device);
  return nb::make_tuple(found.array, found_scores.array, classes.array, indices.array, count.array);
}

/// With `channels_last`, `out` is `[K, height, width, C]`.
void align_regions(nb::handle framework, const nb::list& features,
                   const std::vector<float>& spatial_scales, nb::handle boxes, nb::handle out,
                   bool channels_last, int sampling_ratio, bool aligned, double canonical_scale,
                   int canonical_level) {
  Call call(framework);
  Operand result = call.operand("the result", out);
  View values = array_of("the result", result);
  if (channels_last) {
    for (Shape* axes : {&values.shape, &values.strides}) {
      *axes = {(*axes)[0], (*axes)[3], (*axes)[1], (*axes)[2]};
    }
    result.values = values;
  }
  std::vector<FeatureMap> levels;
  for (const nb::handle level : features) {
    levels.push_back({call.operand("features", level), spatial_scales.at(levels.size())});
  }
  const View regions = call.view("boxes", boxes);
  const Context context = call.context(values.device, 0);
  without_gil([&] {
    roi_align(context, levels, regions, result,
              {sampling_ratio, aligned, canonical_scale, canonical_level});
  });
}

}  // namespace

void bind_nms(nb::module_& module) {
  nb::enum_<BoxFormat>(module, "BoxFormat")
      .value("xyxy", BoxFormat::xyxy)
      .value("xywh", BoxFormat::xywh)
      .value("cxcywh", BoxFormat::cxcywh);
  nb::enum_<Overlap>(module, "Overlap")
      .value("polygon", Overlap::polygon)
      .value("probiou", Overlap::probiou);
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
      .def_rw("iou_threshold", &DetectOptions::iou_threshold)
      .def("set_rotated", [](DetectOptions& options, Overlap overlap, bool greedy) {
        options.rotated = {overlap, greedy};
      });

  const auto any = nb::arg().none();
  module.def("nms", nms_sized, any, any, any, any, any, any, any);
  module.def("nms_padded", nms_padded, any, any, any, any, any, any, any, any, any, any, any, any);
  module.def("explain_nms", explain_nms, any, any, any, any, any);
  module.def("roi_align", align_regions, any, any, any, any, any, any, any, any, any, any);
  module.def("box_nms", mxnet_nms, any, any, any, any);
  module.def("onnx_nms", onnx_sized, any, any, any, any, any, any, any);
  module.def("detect", detect_objects, any, any, any, any, any, any, any, any, any, any, any, any,
             any, any);
}

}  // namespace sievelet::python

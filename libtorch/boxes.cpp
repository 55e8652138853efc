// NMS, `detect` and `roi_align`.
#include <torch/csrc/stable/ops.h>

#include "core/views.hpp"
#include "ops/along_axes.hpp"
#include "ops/nms_call.hpp"
#include "sievelet/array.hpp"
#include "sievelet/roi_align.hpp"
#include "tensors.hpp"

namespace sievelet::libtorch {
namespace {

using Count = std::optional<int64_t>;
using Real = std::optional<double>;
using Name = std::optional<std::string>;

BoxFormat box_format_named(std::string_view name) {
  using enum BoxFormat;
  return choose<BoxFormat>("box_format", name,
                           {{"xyxy", xyxy}, {"xywh", xywh}, {"cxcywh", cxcywh}});
}

Overlap overlap_named(std::string_view name) {
  return choose<Overlap>("overlap", name,
                         {{"polygon", Overlap::polygon}, {"probiou", Overlap::probiou}});
}

/// Makes the results of one call of the engine, and runs it.
class Results {
 public:
  Results(NmsCall& engine, Device device, Count max_out)
      : engine_(engine), device_(device), count_(max_out.value_or(engine.most_kept())) {
    engine.limit(count_);
  }

  [[nodiscard]] int64_t count() const { return count_; }

  /// One for each image, with `each` as its last axes.
  View add(DType dtype, std::initializer_list<int64_t> each) {
    const Result result(device_, dtype, appended(engine_.images(), each));
    tensors_.push_back(result.tensor);
    return result.view;
  }

  Tensors run() {
    engine_.run(Scratch(device_, engine_.workspace_bytes()));
    return tensors_;
  }

 private:
  NmsCall& engine_;
  Device device_;
  int64_t count_;
  Tensors tensors_;
};

struct Nms {
  Arguments& in;
  Tensor boxes = in.take<Tensor>();
  Tensor scores = in.take<Tensor>();
  OptionalTensor classes = in.take<OptionalTensor>();
  double iou_threshold = in.take<double>();
  Name overlap = in.take<Name>();
  bool greedy = in.take<bool>();

  [[nodiscard]] Tensor run() const {
    const View corners = view_of(boxes);
    if (corners.shape.rank() != 2) fail("boxes has shape ", corners.shape, "; expected two axes");
    const View ranks = view_of(scores);
    const NmsOptions options{iou_threshold, view_of(classes)};
    NmsCall engine =
        overlap ? NmsCall::for_rotated(corners, ranks, options, {overlap_named(*overlap), greedy})
                : NmsCall::for_nms(corners, ranks, options);
    Result indices(corners.device, DType::int64, {corners.shape[0]});
    const Result count(corners.device, DType::int64, {});
    engine.write_to(Kept{indices.view, count.view});
    const Scratch scratch(corners.device, engine.workspace_bytes());
    engine.run(scratch);
    synchronize(scratch);
    return torch::stable::narrow(indices.tensor, 0, 0, Array::copy_of(count.view).as<int64_t>()[0]);
  }
};

struct NmsPadded {
  Arguments& in;
  Tensor boxes = in.take<Tensor>();
  Tensor scores = in.take<Tensor>();
  double iou_threshold = in.take<double>();
  OptionalTensor classes = in.take<OptionalTensor>();
  OptionalTensor counts = in.take<OptionalTensor>();
  std::string box_format = in.take<std::string>();
  Real score_threshold = in.take<Real>();
  Count top_k = in.take<Count>();
  Count max_out = in.take<Count>();
  Name decay = in.take<Name>();
  double sigma = in.take<double>();

  [[nodiscard]] NmsCall engine_for(const View& corners) const {
    const NmsOptions options{iou_threshold,   view_of(classes),
                             view_of(counts), box_format_named(box_format),
                             score_threshold, top_k};
    if (!decay) return NmsCall::for_nms(corners, view_of(scores), options);
    const auto kind =
        choose<Decay>("decay", *decay, {{"linear", Decay::linear}, {"gaussian", Decay::gaussian}});
    return NmsCall::for_soft_nms(corners, view_of(scores), {options, kind, sigma});
  }

  [[nodiscard]] Tensors run() const {
    const View corners = view_of(boxes);
    NmsCall engine = engine_for(corners);
    Results results(engine, corners.device, max_out);
    const int64_t most = results.count();
    engine.write_to(Kept{results.add(DType::int64, {most}), results.add(DType::int64, {})});
    if (decay) {
      engine.write_to(NmsJob::out_scores, "new_scores", results.add(DType::float32, {most}),
                      DType::float32, {most});
    }
    return results.run();
  }
};

struct Detect {
  Arguments& in;
  Tensor boxes = in.take<Tensor>();
  OptionalTensor scores = in.take<OptionalTensor>();
  OptionalTensor anchors = in.take<OptionalTensor>();
  OptionalTensor objectness = in.take<OptionalTensor>();
  OptionalTensor counts = in.take<OptionalTensor>();
  OptionalTensor image_sizes = in.take<OptionalTensor>();
  OptionalTensor class_thresholds = in.take<OptionalTensor>();
  OptionalTensor angles = in.take<OptionalTensor>();
  Integers whole_sizes = in.take<std::optional<Integers>>().value_or(Integers());
  Integers levels = in.take<std::optional<Integers>>().value_or(Integers());
  Count top_k = in.take<Count>();
  Count max_out = in.take<Count>();
  Count num_classes = in.take<Count>();
  std::optional<Integers> classes = in.take<std::optional<Integers>>();
  Count background = in.take<Count>();
  std::vector<double> box_weights = in.take<std::vector<double>>();
  Real min_size = in.take<Real>();
  Real score_threshold = in.take<Real>();
  double iou_threshold = in.take<double>();
  Name box_format = in.take<Name>();
  Name activation = in.take<Name>();
  std::string overlap = in.take<std::string>();
  bool across_levels = in.take<bool>();
  bool multi_label = in.take<bool>();
  bool agnostic = in.take<bool>();
  bool top_k_per_class = in.take<bool>();
  bool greedy = in.take<bool>();

  [[nodiscard]] DetectOptions options() const {
    using enum ScoreActivation;
    DetectOptions made;
    made.anchors = view_of(anchors);
    made.objectness = view_of(objectness);
    made.counts = view_of(counts);
    made.image_sizes = view_of(image_sizes);
    made.class_thresholds = view_of(class_thresholds);
    made.angles = view_of(angles);
    made.levels = levels;
    made.top_k = top_k;
    if (classes) made.classes = *classes;
    if (background) made.background = static_cast<int>(*background);
    if (box_weights.size() != 4) fail("box_weights has ", box_weights.size(), "; expected 4");
    std::ranges::copy(box_weights, made.box_weights.begin());
    made.min_size = min_size;
    made.score_threshold = score_threshold;
    made.iou_threshold = iou_threshold;
    made.box_format = box_format_named(box_format.value_or(scores && !angles ? "xyxy" : "cxcywh"));
    made.activation =
        choose<ScoreActivation>("activation", activation.value_or("none"),
                                {{"sigmoid", sigmoid}, {"softmax", softmax}, {"none", none}});
    made.rotated = {overlap_named(overlap), greedy};
    made.across_levels = across_levels;
    made.multi_label = multi_label;
    made.agnostic = agnostic;
    made.top_k_per_class = top_k_per_class;
    return made;
  }

  /// Returns the array that `options` then reads, unless all images have one size.
  std::optional<Result> set_whole_sizes(DetectOptions& options, Device device) const {
    const std::vector<float> sizes(whole_sizes.begin(), whole_sizes.end());
    if (sizes.size() % 2 != 0) fail("whole_sizes has ", sizes.size(), " numbers; expected pairs");
    if (sizes.empty()) return std::nullopt;
    if (std::equal(sizes.begin() + 2, sizes.end(), sizes.begin())) {
      options.image_size = {sizes[0], sizes[1]};
      return std::nullopt;
    }
    const Shape shape{std::ssize(sizes) / 2, 2};
    const Result on_host(Device::cpu(), DType::float32, shape);
    std::ranges::copy(sizes, static_cast<float*>(on_host.view.data));
    Result placed(device, DType::float32, shape);
    torch::stable::copy_(placed.tensor, on_host.tensor);
    options.image_sizes = placed.view;
    return placed;
  }

  [[nodiscard]] Tensors run() const {
    const View first = view_of(boxes);
    View corners = first;
    View ranks = scores ? view_of(*scores) : first;
    if (!scores) {  // YOLO's head
      if (first.shape.rank() < 2) fail("boxes has shape ", first.shape, "; expected more axes");
      corners = first.slice(-2, 0, 4).transposed();
      ranks = first.slice(-2, 4, num_classes ? 4 + *num_classes : first.shape[-2]).transposed();
    }
    DetectOptions settings = options();
    const auto sizes = set_whole_sizes(settings, first.device);
    NmsCall engine = NmsCall::for_detect(corners, ranks, settings);
    Results results(engine, first.device, max_out);
    const int64_t most = results.count();
    engine.write_to(Detections{results.add(DType::float32, {most, angles ? 5 : 4}),
                               results.add(DType::float32, {most}),
                               results.add(DType::int64, {most}), results.add(DType::int64, {most}),
                               results.add(DType::int64, {})});
    return results.run();
  }
};

struct RoiAlign {
  Arguments& in;
  Tensors features = in.take<Tensors>();
  Tensor boxes = in.take<Tensor>();
  Integers size = in.take<Integers>();
  bool channels_last = in.take<bool>();
  DType dtype = in.take_dtype();
  std::vector<double> spatial_scales = in.take<std::vector<double>>();
  RoiAlignOptions options{static_cast<int>(in.take<int64_t>()), in.take<bool>(), in.take<double>(),
                          static_cast<int>(in.take<int64_t>())};
  std::vector<OptionalTensor> parameters = in.take<std::vector<OptionalTensor>>();
  std::vector<double> constants = in.take<std::vector<double>>();
  Integers axes = in.take<Integers>();

  /// The maps come first, and then the result.
  [[nodiscard]] Operand operand(size_t index, const View& values) const {
    if (!is_byte(values.dtype)) return values;
    const auto at = [&](const char* name, size_t place) {
      return along_axes(name, either(parameters.at(place), constants.at(place)), values.shape,
                        axes);
    };
    return Quantized{values, at("scale", 2 * index), at("zero_point", 2 * index + 1)};
  }

  [[nodiscard]] Tensor run() const {
    std::vector<FeatureMap> levels;
    for (const Tensor& map : features) {
      const size_t index = levels.size();
      levels.push_back({operand(index, view_of(map)), float(spatial_scales.at(index))});
    }
    const View regions = view_of(boxes);
    const Shape shape{leading(regions.shape, -1).elements(), features.at(0).size(1), size.at(0),
                      size.at(1)};
    const Result y = channels_last ? Result::image(regions.device, dtype, shape)
                                   : Result(regions.device, dtype, shape);
    roi_align(Scratch(regions.device), levels, regions, operand(levels.size(), y.view), options);
    return y.tensor;
  }
};

}  // namespace

void define_boxes(Library& schemas, Library& kernels) {
  define<Nms>(schemas, kernels, "nms",
              "(Tensor boxes, Tensor scores, Tensor? classes, float iou_threshold, str? overlap, "
              "bool greedy) -> Tensor");
  define<NmsPadded>(schemas, kernels, "nms_padded",
                    "(Tensor boxes, Tensor scores, float iou_threshold, Tensor? classes, "
                    "Tensor? counts, str box_format, float? score_threshold, SymInt? top_k, "
                    "SymInt? max_out, str? decay, float sigma) -> Tensor[]");
  define<Detect>(
      schemas, kernels, "detect",
      "(Tensor boxes, Tensor? scores, Tensor? anchors, Tensor? objectness, Tensor? counts, "
      "Tensor? image_sizes, Tensor? class_thresholds, Tensor? angles, SymInt[]? whole_sizes, "
      "SymInt[]? levels, SymInt? top_k, SymInt? max_out, int? num_classes, int[]? classes, "
      "int? background, float[] box_weights, float? min_size, float? score_threshold, "
      "float iou_threshold, str? box_format, str? activation, str overlap, bool across_levels, "
      "bool multi_label, bool agnostic, bool top_k_per_class, bool greedy) -> Tensor[]");
  define<RoiAlign>(schemas, kernels, "roi_align",
                   "(Tensor[] features, Tensor boxes, int[] output_size, bool channels_last, "
                   "ScalarType dtype, float[] spatial_scales, int sampling_ratio, bool aligned, "
                   "float canonical_scale, int canonical_level, Tensor?[] parameters, "
                   "float[] constants, int[] axes) -> Tensor");
}

}  // namespace sievelet::libtorch

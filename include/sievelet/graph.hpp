#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sievelet/conv.hpp"
#include "sievelet/detect.hpp"
#include "sievelet/epilogue.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// A small graph of the library's operators, which fuses itself and takes its shapes from each
/// call. It is built node by node; `set_outputs` then finishes it, and from there on it is
/// immutable and safe to run from many threads and streams. Copies share one graph.
class Graph {
 public:
  /// An extent, or a symbol that each call binds. Axes with one symbol must be equally long.
  struct Dimension {
    std::int64_t extent = -1;  ///< -1 where it is not fixed
    std::string symbol = {};   ///< empty where it is fixed, or may be anything

    Dimension() = default;
    Dimension(std::integral auto fixed) : extent(fixed) {}
    Dimension(std::string name) : symbol(std::move(name)) {}
    Dimension(const char* name) : symbol(name) {}
    friend bool operator==(const Dimension&, const Dimension&) = default;
  };
  using Dimensions = std::vector<Dimension>;

  /// A node's result, or a number. A quantized value carries its scale and zero point.
  class Value {
   public:
    Value(double number) : number_(number) {}

   private:
    friend class Graph;
    Value(const void* graph, int id) : graph_(graph), id_(id) {}

    const void* graph_ = nullptr;
    int id_ = -1;
    double number_ = 0;
  };

  explicit Graph(Device device = Device::cpu());

  /// Declares an array that each call passes.
  Value input(const std::string& name, const Dimensions& shape, DType dtype = DType::float32);
  /// Copies `array` to the graph's device.
  Value constant(const View& array);

  /// As `sievelet::linear`, for a weight without a gate. The graph keeps `w`, once however often it
  /// is used. The result is of `dtype`; by default of x's float type, or float32.
  Value linear(Value x, const Weight& w, std::optional<Value> bias = {},
               std::optional<DType> dtype = {});

  /// As `sievelet::conv2d`, with the result types of `linear`. With int32 as `dtype` it gives the
  /// exact sums.
  Value conv2d(Value x, const Weight& w, std::optional<Value> bias = {},
               const ConvGeometry& geometry = {}, std::optional<DType> dtype = {});
  /// Of `[B, C, H, W]` floats, or of bytes, which keep their scale and zero point.
  Value max_pool2d(Value x, HeightWidth kernel_size, const ConvGeometry& geometry,
                   bool ceil_mode = false);
  /// The mean of each channel of floats or of a quantized value, as `[B, C, 1, 1]` floats.
  Value global_average_pool(Value x);

  /// The steps of an `Epilogue`, on floats and quantized values. They compute in float32; the
  /// result has the type that the float arrays share, or else float32.
  Value add(Value a, Value b);
  Value sub(Value a, Value b);
  Value mul(Value a, Value b);
  Value div(Value a, Value b);
  Value minimum(Value a, Value b);
  Value maximum(Value a, Value b);
  Value activate(Value x, Activation activation);
  Value leaky_relu(Value x, float negative_slope = 0.01F);
  Value clamp(Value x, float min, float max);
  /// Rounds to another float type, or dequantizes.
  Value convert(Value x, DType dtype);

  /// `scale` and `zero_point` broadcast to `x`.
  Value quantize(Value x, Value scale, Value zero_point = 0, DType dtype = DType::int8);
  /// Computes a scale for each position along `axes`, or one for the whole. uint8 without
  /// `symmetric` is ONNX's DynamicQuantizeLinear.
  Value quantize_dynamic(Value x, const std::vector<int>& axes = {}, DType dtype = DType::int8,
                         bool symmetric = true);
  /// Gives int8 or uint8 `values` a scale and zero point, in place of any that they had.
  Value quantized(Value values, Value scale, Value zero_point = 0);
  Value dequantize(Value q, DType dtype = DType::float32);
  [[nodiscard]] Value scale_of(Value q) const;
  [[nodiscard]] Value zero_point_of(Value q) const;

  /// `(norm(x) * weight + bias) * (1 + scale) + shift`. The values are floats that broadcast to
  /// `x`.
  struct NormOptions {
    std::optional<Value> weight = {};
    std::optional<Value> bias = {};
    double eps = 1e-5;
    std::optional<Value> scale = {};
    std::optional<Value> shift = {};
  };
  /// Over the last axis, in float32. The result has x's type.
  Value layer_norm(Value x, const NormOptions& options);
  Value rms_norm(Value x, const NormOptions& options);

  Value softmax(Value x, int axis = -1);
  /// `shape` holds extents, the inputs' symbols, and at most one -1 for the rest.
  Value reshape(Value x, const Dimensions& shape);
  /// Positions `begin` up to `end` along one axis.
  Value slice(Value x, int axis, std::int64_t begin, std::int64_t end);

  /// The values that stand in for the arrays of `NmsOptions` and `DetectOptions`.
  struct BoxValues {
    Value boxes;
    Value scores;
    std::optional<Value> classes = {};
    std::optional<Value> anchors = {};
    std::optional<Value> objectness = {};
    std::optional<Value> counts = {};
    std::optional<Value> image_sizes = {};
  };
  struct Kept {
    Value indices, count;
  };
  struct Detections {
    Value boxes, scores, classes, indices, count;
  };
  /// Without `max_out` there is room for every box that takes part.
  Kept nms(const BoxValues& values, const NmsOptions& options = {},
           std::optional<std::int64_t> max_out = {});
  /// As `sievelet::onnx_nms`.
  Kept onnx_nms(Value boxes, Value scores, const OnnxNmsOptions& options = {});
  /// As `sievelet::detect`, with room for `max_out` detections in each image.
  Detections detect(const BoxValues& values, const DetectOptions& options = {},
                    std::int64_t max_out = 300);

  /// Names the node behind `value` in `explain` and in errors. Labels need not differ.
  Value label(Value value, const std::string& text);

  struct Output {
    std::string name;
    Value value;
  };
  /// Finishes the graph, and fuses it. Synchronous. A quantized output is returned as its int8 or
  /// uint8 values, without their scale.
  void set_outputs(const std::vector<Output>& outputs);

  /// An input or an output.
  struct Port {
    std::string name;
    DType dtype;
    Dimensions shape;
    /// The indices of `onnx_nms` always come with their count. Where that was not asked for, it is
    /// added after the other outputs, and this says whose rows it counts.
    std::optional<std::size_t> counts_rows_of = {};
  };
  [[nodiscard]] Device device() const;
  /// In the order in which the functions below take their arrays.
  [[nodiscard]] std::span<const Port> inputs() const;
  [[nodiscard]] std::span<const Port> outputs() const;

  /// Without `fuse` every node runs alone. None of the three queries reads any data.
  [[nodiscard]] std::vector<Shape> output_shapes(std::span<const View> inputs) const;
  /// Workspace bytes for these inputs, and for any like them with smaller extents.
  [[nodiscard]] std::size_t workspace(std::span<const View> inputs, bool fuse = true) const;
  /// Each kernel, what went into it, and why anything did not; with inputs, also its plan.
  [[nodiscard]] std::string explain(std::span<const View> inputs = {}, bool fuse = true) const;

  /// Only launches, so it can be captured in a CUDA graph.
  void run(const Context& context, std::span<const View> inputs, std::span<const View> outputs,
           bool fuse = true) const;

  /// Not part of the public interface.
  class State;
  [[nodiscard]] State& state() const { return *state_; }

 private:
  struct Edges;
  [[nodiscard]] Edges edges() const;

  std::shared_ptr<State> state_;
};

}  // namespace sievelet

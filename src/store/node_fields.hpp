// How a file spells a node's attributes. Released spellings can never change.
#pragma once

#include <array>
#include <string_view>

#include "graph/node.hpp"

namespace sievelet::store {

template <class Enum, size_t count>
using Spellings = std::array<std::pair<Enum, std::string_view>, count>;

constexpr Spellings<Activation, 6> spellings(Activation) {
  using enum Activation;
  return {{{relu, "relu"},
           {silu, "silu"},
           {sigmoid, "sigmoid"},
           {tanh, "tanh"},
           {gelu, "gelu"},
           {gelu_tanh, "gelu_tanh"}}};
}

constexpr Spellings<BoxFormat, 3> spellings(BoxFormat) {
  using enum BoxFormat;
  return {{{xyxy, "xyxy"}, {xywh, "xywh"}, {cxcywh, "cxcywh"}}};
}

constexpr Spellings<ScoreActivation, 3> spellings(ScoreActivation) {
  using enum ScoreActivation;
  return {{{none, "none"}, {sigmoid, "sigmoid"}, {softmax, "softmax"}}};
}

// Each of these calls `field(key, member)` for the members that a file holds. Writing and reading
// both go through them, so the two cannot drift apart.

template <class Field>
void for_each_field(NmsOptions& options, const Field& field) {
  field("iou_threshold", options.iou_threshold);
  field("box_format", options.box_format);
  field("score_threshold", options.score_threshold);
  field("top_k", options.top_k);
}

template <class Field>
void for_each_field(OnnxNmsOptions& options, const Field& field) {
  field("max_output_boxes_per_class", options.max_output_boxes_per_class);
  field("iou_threshold", options.iou_threshold);
  field("score_threshold", options.score_threshold);
  field("center_point_box", options.center_point_box);
}

template <class Field>
void for_each_field(DetectOptions& options, const Field& field) {
  field("box_weights", options.box_weights);
  field("box_format", options.box_format);
  field("activation", options.activation);
  field("background", options.background);
  field("multi_label", options.multi_label);
  field("score_threshold", options.score_threshold);
  field("across_levels", options.across_levels);
  field("top_k", options.top_k);
  field("top_k_per_class", options.top_k_per_class);
  field("image_size", options.image_size);
  field("min_size", options.min_size);
  field("agnostic", options.agnostic);
  field("iou_threshold", options.iou_threshold);
}

/// The oldest format that has the operator.
constexpr int format_of(graph::Operator op) { return is_norm(op) || makes_images(op) ? 2 : 1; }

/// All but the operator, and the weight or array, which are entries of the file.
template <class Field>
void for_each_field(graph::Node& node, const Field& field) {
  using enum graph::Operator;
  field("inputs", node.inputs);
  field("label", node.label);
  switch (node.op) {
    case input:
      field("name", node.name);
      field("shape", node.shape);
      return field("dtype", node.dtype);
    case number:
    case leaky_relu: return field("number", node.number);
    case linear:
    case convert:
    case quantize: return field("dtype", node.dtype);
    case activate: return field("activation", node.activation);
    case clamp: field("low", node.low); return field("high", node.high);
    case lookup: return field("low", node.low);
    case quantize_dynamic:
      field("axes", node.axes);
      field("dtype", node.dtype);
      return field("symmetric", node.symmetric);
    case conv2d:
    case max_pool2d:
      field("stride", node.stride);
      field("padding", node.padding);
      field("dilation", node.dilation);
      if (node.op == conv2d) return field("dtype", node.dtype);
      field("kernel_size", node.kernel_size);
      return field("ceil_mode", node.ceil_mode);
    case layer_norm:
    case rms_norm: return field("eps", node.number);
    case softmax: return field("axis", node.axis);
    case reshape: return field("shape", node.shape);
    case slice:
      field("axis", node.axis);
      field("begin", node.begin);
      return field("end", node.end);
    case nms: for_each_field(node.nms, field); return field("max_out", node.max_out);
    case onnx_nms: return for_each_field(node.onnx_nms, field);
    case detect:
      for_each_field(node.detect, field);
      field("levels", node.levels);
      return field("max_out", node.max_out);
    case constant:
    case global_average_pool:
    case add:
    case sub:
    case mul:
    case div:
    case minimum:
    case maximum:
    case quantized: return;
  }
}

}  // namespace sievelet::store

// The rest of a call: giving each value an address, planning the kernels, and launching them.
#include "graph/runner.hpp"

#include <algorithm>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "graph/boxes.hpp"
#include "graph/passes.hpp"
#include "graph/rows.hpp"
#include "ops/softmax.hpp"
#include "ops/staging.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::graph {
namespace {

/// The address of whatever has none yet. Plans depend on alignment, and nothing is read from it.
alignas(Regions::alignment) std::byte nowhere[Regions::alignment];

/// A call that needs more takes far longer than planning it twice, and should not burden the next.
constexpr size_t largest_usual_workspace = 64 << 20;

int64_t tokens_in(const Shape& shape) { return leading(shape, -1).elements(); }

/// From one feature's tokens to the next, in a feature-major result.
int64_t token_pitch(const View& result) {
  const int size = size_of(result.dtype);
  return padded_row_bytes(result.device, tokens_in(result.shape), size) / size;
}

Shape feature_major_strides(const View& view) {
  return appended(row_major_strides(leading(view.shape, -1)), {token_pitch(view)});
}

/// Whether a row kernel writes `value` feature-major.
bool is_transposed_by(const Kernel& kernel, ValueId value) {
  return kernel.rows && kernel.rows->feature_major && value == kernel.rows->quantized.values;
}

Shape stored_shape(Shape shape, const Assignment& assignment) {
  if (assignment.pads_rows) shape[-1] = round_up(shape[-1], piece);
  return shape;
}

bool is_row_major(const View& view) {
  return view.shape.elements() <= 1 || merged_stride(view, 0, view.shape.rank()) == 1;
}

void make_row_major(View& view, void* data) {
  view.data = data;
  view.strides = row_major_strides(view.shape);
}

/// Makes a product's arguments those of one matrix with a transposed result, if their strides
/// allow it. They all broadcast to `tokens` and a last axis.
bool as_one_matrix(Operand& x, Epilogue& epilogue, const Shape& tokens) {
  bool merges = true;
  const auto matrix_of = [&](const View& view) {
    const View wide =
        broadcast_to(view, appended(tokens, {view.shape.rank() == 0 ? 1 : view.shape[-1]}));
    const auto stride = merged_stride(wide, 0, tokens.rank());
    merges = merges && stride;
    return View(view.data, view.dtype, {tokens.elements(), wide.shape[-1]},
                {stride.value_or(0), wide.strides[-1]}, view.device);
  };
  const auto steps = epilogue.steps();
  const auto operands =
      steps.subspan(!steps.empty() && steps[0].kind == Epilogue::Step::Kind::gate);
  for_each_array(x, matrix_of);
  for (Epilogue::Step& step : operands) for_each_array(step.operand, matrix_of);
  if (!merges) return false;
  for_each_array(x, [&](View& view) { view = matrix_of(view); });
  for (Epilogue::Step& step : operands) {
    for_each_array(step.operand, [&](View& view) { view = matrix_of(view).transposed(); });
  }
  return true;
}

}  // namespace

Runner::Runner(const Definition& definition, const Schedule& schedule,
               std::span<const Output> outputs)
    : definition_(definition),
      schedule_(schedule),
      outputs_(outputs),
      launches_(schedule.kernels.size()),
      buffer_bytes_(schedule.buffers),
      buffers_(schedule.buffers) {
  input_ranges_.reserve(definition.inputs().size());
  output_ranges_.reserve(outputs.size());
  for (const ValueFacts& value : definition.values()) {
    const Node& node = definition.nodes()[value.node];
    views_.push_back(node.op == Operator::constant
                         ? View(node.array)
                         : View(nullptr, value.dtype, {}, definition.device()));
  }
  for (size_t index = 0; index < launches_.size(); ++index) {
    launches_[index].options.epilogue = schedule.kernels[index].epilogue;
  }
}

const Node& Runner::head_of(const Kernel& kernel) const {
  return definition_.nodes()[kernel.nodes[0]];
}

std::span<View> Runner::results_of(int node) {
  return {views_.data() + definition_.first_result(node),
          views_.data() + definition_.first_result(node + 1)};
}

size_t Runner::prepare(std::span<const View> outputs, const Context& context) {
  check_outputs(outputs, context.workspace);
  stream_ = context.stream;
  const size_t bytes = lay_out(outputs, context.workspace, false);
  if (bytes <= largest_usual_workspace) usual_bytes_ = std::max(usual_bytes_, bytes);
  return bytes;
}

size_t Runner::most_workspace_bytes() { return lay_out({}, {}, true); }

std::vector<std::string> Runner::plans() {
  lay_out({}, {}, false);
  std::vector<std::string> plans;
  plans.reserve(launches_.size());
  for (const Launch& launch : launches_) {
    plans.push_back(launch.product  ? launch.product->explain()
                    : launch.conv   ? launch.conv->explain()
                    : launch.copies ? "pass: copies x, since it has gaps\n"
                                    : "");
  }
  return plans;
}

// The workspace holds the buffers, then any copies, then the scratch that the kernels share.
size_t Runner::lay_out(std::span<const View> outputs, std::span<std::byte> workspace, bool most) {
  const size_t padding =
      (0 - reinterpret_cast<std::uintptr_t>(workspace.data())) % Regions::alignment;
  workspace_ = workspace.subspan(std::min(padding, workspace.size()));
  destinations_ = outputs;
  covers_smaller_ = most;
  regions_ = {};
  for (const ValueId input : definition_.inputs()) {
    if (views_[input].data == nullptr && outputs.empty()) views_[input].data = nowhere;
  }
  reserve_buffers();
  size_t scratch = 0;
  for (size_t index = 0; index < launches_.size(); ++index) {
    const Kernel& kernel = schedule_.kernels[index];
    scratch = std::max(scratch, on_behalf_of(definition_, kernel.nodes[0],
                                             [&] { return plan(kernel, launches_[index]); }));
  }
  const size_t bytes = regions_.bytes() + scratch;
  return bytes == 0 ? 0 : bytes + Regions::alignment;
}

std::byte* Runner::reserve(size_t bytes) {
  const size_t offset = regions_.reserve(1, bytes);
  if (regions_.bytes() >> 60 != 0) fail("the call needs more than 2^60 bytes, which is the limit");
  return offset + bytes <= workspace_.size() ? workspace_.data() + offset : nowhere;
}

void Runner::reserve_buffers() {
  std::ranges::fill(buffer_bytes_, 0);
  for (const Kernel& kernel : schedule_.kernels) {
    for (const ValueId value : kernel.stored) {
      const View& view = views_[value];
      const Assignment& assignment = schedule_.assignments[value];
      const bool lies_in_output = assignment.output >= 0 && !destinations_.empty() &&
                                  is_row_major(destinations_[assignment.output]);
      if (assignment.buffer < 0 || lies_in_output) continue;
      const int64_t elements = kernel.feature_major || is_transposed_by(kernel, value)
                                   ? Shape{token_pitch(view), view.shape[-1]}.elements()
                                   : stored_shape(view.shape, assignment).elements();
      size_t& bytes = buffer_bytes_[assignment.buffer];
      bytes = std::max<size_t>(bytes, elements * size_of(view.dtype));
    }
  }
  std::ranges::transform(buffer_bytes_, buffers_.begin(),
                         [this](size_t bytes) { return reserve(bytes); });
}

void Runner::place(ValueId value) {
  const Assignment& assignment = schedule_.assignments[value];
  View& view = views_[value];
  if (assignment.output >= 0 && !destinations_.empty()) {
    const View& destination = destinations_[assignment.output];
    if (outputs_[assignment.output].value == value) return void(view = destination);
    if (is_row_major(destination)) return make_row_major(view, destination.data);
  }
  view.data = assignment.buffer < 0 ? nowhere : buffers_[assignment.buffer];
  view.strides = assignment.channels_last ? channels_last(view.data, view.dtype, view.shape).strides
                                          : row_major_strides(stored_shape(view.shape, assignment));
}

/// Whether a value that has none in this call may have some in a smaller one.
bool Runner::may_have_gaps(ValueId value) const {
  const Assignment& assignment = schedule_.assignments[value];
  return assignment.is_sliced || schedule_.assignments[assignment.root].output >= 0;
}

void Runner::place_view(const Kernel& kernel, Launch& launch) {
  const Node& node = head_of(kernel);
  const View& source = views_[node.inputs[0]];
  View& view = views_[kernel.result];
  if (node.op != Operator::reshape) {
    view = node.op == Operator::slice ? source.slice(node.axis, node.begin, node.end) : source;
    return;
  }
  launch.copies = !is_row_major(source) || (covers_smaller_ && may_have_gaps(node.inputs[0]));
  make_row_major(
      view, launch.copies ? reserve(view.shape.elements() * size_of(view.dtype)) : source.data);
}

void Runner::bind_operand(Operand& operand, const Parts& parts) const {
  const auto bind = [this](Parameter& parameter, ValueId value) {
    if (value == none) return;
    if (const auto& number = definition_[value].number) {
      parameter.number = *number;
    } else {
      parameter.array = views_[value];
    }
  };
  bind(operand.values, parts.values);
  bind(operand.scale, parts.scale);
  bind(operand.zero_point, parts.zero_point);
}

size_t Runner::plan(const Kernel& kernel, Launch& launch) {
  const Node& node = head_of(kernel);
  if (is_view(node.op)) {
    place_view(kernel, launch);
    return 0;
  }
  for (const ValueId value : kernel.stored) {
    place(value);
    if (is_transposed_by(kernel, value))
      views_[value].strides = feature_major_strides(views_[value]);
  }
  if (kernel.rows) {
    check_extents("the result", views_[kernel.rows->floats].shape);
    return 0;
  }
  if (selects_boxes(node.op)) return BoxCall(node, views_).workspace_bytes(covers_smaller_);
  bind_operand(launch.x, kernel.x);
  for (size_t step = 0; step < kernel.operands.size(); ++step) {
    bind_operand(launch.options.epilogue.steps()[step].operand, kernel.operands[step]);
  }
  launch.y = views_[kernel.result];
  if (node.op == Operator::conv2d) {
    const PlannedStream stream = destinations_.empty() ? PlannedStream() : stream_;
    return launch.conv
        .emplace(definition_, kernel, views_, launch.x, launch.options.epilogue, stream)
        .workspace_bytes(covers_smaller_);
  }
  if (kernel.weight) return plan_product(kernel, launch);
  check_extents("the result", launch.y.shape);
  return node.op == Operator::quantize_dynamic ? quantize_dynamic_workspace(views_[kernel.x.values])
                                               : 0;
}

size_t Runner::plan_product(const Kernel& kernel, Launch& launch) {
  View& result = views_[kernel.result];
  const View& x = views_[kernel.x.values];
  ProductOptions& options = launch.options;
  if (is_byte(x.dtype)) launch.x.rotation = kernel.weight->rotation();
  if (kernel.bias != none) options.bias = views_[kernel.bias];
  options.transpose_out = kernel.feature_major && !covers_smaller_ &&
                          as_one_matrix(launch.x, options.epilogue, leading(result.shape, -1));
  if (options.transpose_out) {
    const int64_t tokens = tokens_in(result.shape);
    const int64_t pitch = token_pitch(result);
    result.strides = feature_major_strides(result);
    launch.y = {result.data, result.dtype, {result.shape[-1], tokens}, {pitch, 1}, result.device};
  }
  if (covers_smaller_ && may_have_gaps(kernel.x.values)) {
    launch.x.values = View(nowhere + size_of(x.dtype), x.dtype, x.shape, x.strides, x.device);
  }
  const ProductCall& call = launch.product.emplace(
      launch.x, *kernel.weight, options, false, destinations_.empty() ? PlannedStream() : stream_);
  if (!covers_smaller_) return call.workspace_bytes();
  // With fewer tokens an operand may enlarge the product, whose sums then need room.
  Regions sums;
  if (kernel.may_enlarge) {
    const int64_t rows = x.shape.rank() < 2 ? 1 : x.shape[-2];
    sums.reserve(Shape{leading(x.shape, -2).elements(), round_up(rows, piece),
                       round_up(kernel.weight->packed().layout.features, piece)}
                     .elements(),
                 sizeof(float));
  }
  return call.most_workspace_bytes() + sums.workspace_bytes();
}

void Runner::launch(const Context& context) {
  if (context.device != definition_.device()) {
    fail("the context is on ", context.device, "; expected ", definition_.device(),
         ", as the graph is");
  }
  const Context inner{context.device, context.stream, workspace_.subspan(regions_.bytes())};
  for (size_t index = 0; index < launches_.size(); ++index) {
    const Kernel& kernel = schedule_.kernels[index];
    on_behalf_of(definition_, kernel.nodes[0], [&] { launch(inner, kernel, launches_[index]); });
  }
  for (size_t index = 0; index < outputs_.size(); ++index) {
    if (output(index).data != destinations_[index].data) {
      copy(inner, output(index), destinations_[index]);
    }
  }
}

void Runner::launch(const Context& context, const Kernel& kernel, const Launch& launch) {
  const Node& node = head_of(kernel);
  const View& x = views_[kernel.x.values];
  if (launch.product) return launch.product->run(context, launch.y);
  if (launch.conv) return launch.conv->run(context, launch.y);
  if (kernel.rows) return row_call(definition_, kernel, views_).run(context);
  if (is_step(node.op)) return run_pass(context, launch.x, launch.options.epilogue, launch.y);
  if (selects_boxes(node.op)) {
    return BoxCall(node, views_).run(context, results_of(kernel.nodes[0]));
  }
  if (node.op == Operator::softmax) return softmax(context, x, node.axis, launch.y);
  if (launch.copies) {
    return copy(context, x, {views_[kernel.result].data, x.dtype, x.shape, x.device});
  }
  if (is_view(node.op)) return;
  Operand y;
  bind_operand(y, parts_of(definition_, kernel.result));
  if (is_pool(node.op)) return run_pool(context, node, launch.x, y);
  find_scales_and_quantize(context, x, y);
}

}  // namespace sievelet::graph

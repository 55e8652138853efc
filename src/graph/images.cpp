#include "graph/images.hpp"

#include "graph/dimensions.hpp"
#include "graph/passes.hpp"
#include "graph/uses.hpp"
#include "ops/pooling.hpp"

namespace sievelet::graph {
namespace {

PoolOptions pool_options(const Node& node) {
  return {{node.kernel_size[0], node.kernel_size[1]}, geometry_of(node), node.ceil_mode};
}

/// The `[N]` view of a bias, which a fused addition gives as `[N, 1, 1]` or `[1, N, 1, 1]`.
std::optional<View> bias_of(const Kernel& kernel, std::span<const View> views) {
  if (kernel.bias == none) return std::nullopt;
  const View& bias = views[kernel.bias];
  const int axis = bias.shape.rank() == 1 ? -1 : -3;
  return View(bias.data, bias.dtype, {bias.shape[axis]}, {bias.strides[axis]}, bias.device);
}

std::optional<StaticGrid> grid_of(const Definition& definition, ValueId quantized) {
  if (quantized == none) return std::nullopt;
  const ValueFacts& bytes = definition[quantized];
  return StaticGrid{definition[bytes.scale].number.value(),
                    definition[bytes.zero_point].number.value(), bytes.dtype};
}

}  // namespace

ConvGeometry geometry_of(const Node& node) {
  const auto [top, left, bottom, right] = node.padding;
  return {{node.stride[0], node.stride[1]},
          {top, left},
          {node.dilation[0], node.dilation[1]},
          HeightWidth(bottom, right)};
}

void set_geometry(Node& node, const ConvGeometry& geometry) {
  const HeightWidth end = geometry.padding_end.value_or(geometry.padding);
  node.stride = {geometry.stride.height, geometry.stride.width};
  node.padding = {geometry.padding.height, geometry.padding.width, end.height, end.width};
  node.dilation = {geometry.dilation.height, geometry.dilation.width};
}

Dimensions image_dimensions(const Definition& definition, const Node& node) {
  Dimensions shape = definition[node.inputs[0]].shape;
  if (node.op == Operator::global_average_pool) return {shape[0], shape[1], 1, 1};
  std::array<int64_t, 2> size = node.kernel_size;
  if (node.op == Operator::conv2d) {
    const Shape filter = definition.weights()[node.weight].shape();
    shape[1] = filter[0];
    size = {filter[2], filter[3]};
  }
  // Any window may fit an open axis, so there a single tap stands in for it.
  const auto checked = [&](int axis) {
    return is_fixed(shape[2 + axis]) ? size.at(axis) : std::min<int64_t>(size.at(axis), 1);
  };
  const Shape result =
      Windows(assuming(shape, 1), {checked(0), checked(1)}, geometry_of(node), node.ceil_mode)
          .result_shape(1, 1);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t padding = node.padding.at(axis) + node.padding.at(axis + 2);
    const int64_t dilation = node.dilation.at(axis);
    const bool keeps_extent = node.stride.at(axis) == 1 && padding % dilation == 0 &&
                              padding / dilation == size.at(axis) - 1;
    Dimension& extent = shape[2 + axis];
    if (!keeps_extent) extent = is_fixed(extent) ? result[2 + axis] : Dimension();
  }
  return shape;
}

Shape image_shape(const Definition& definition, const Node& node, const Shape& x) {
  if (node.op == Operator::conv2d) {
    return conv2d_shape(x, definition.weights()[node.weight].shape(), geometry_of(node));
  }
  if (node.op == Operator::max_pool2d) return max_pool2d_shape(x, pool_options(node));
  check_images("x", x);
  return {x[0], x[1], 1, 1};
}

void fuse_images(const Definition& definition, std::span<const ValueId> outputs,
                 std::vector<Kernel>& kernels) {
  const Uses uses(definition, outputs, kernels);
  for (Kernel& pass : kernels) {
    if (!uses.quantizes_by_numbers(&pass)) continue;
    Kernel* before = uses.maker(pass.x.values);
    const std::vector<Kernel*>& readers = uses.readers(pass.result);
    Kernel* after = readers.size() == 1 ? readers[0] : nullptr;
    if (uses.runs(before, {Operator::global_average_pool}) &&
        uses.readers(pass.x.values).size() == 1) {
      before->nodes.push_back(pass.nodes[0]);
      before->result = pass.result;
      before->stored = pass.stored;
      pass.nodes.clear();
    } else if (after != nullptr && after->x.values == pass.result &&
               definition.nodes()[after->nodes[0]].op == Operator::conv2d &&
               definition[after->result].dtype != DType::int32) {
      after->x = pass.x;
      after->x_as = pass.result;
      pass.nodes.clear();
    }
  }
  Uses::drop_joined(kernels);
}

void run_pool(const Context& context, const Node& node, const Operand& x, const Operand& y) {
  if (node.op == Operator::global_average_pool) return global_average_pool(context, x, y);
  max_pool2d(context, x.values.array.value(), y.values.array.value(), pool_options(node));
}

ConvLaunch::ConvLaunch(const Definition& definition, const Kernel& kernel,
                       std::span<const View> views, const Operand& x, const Epilogue& epilogue,
                       PlannedStream stream)
    : epilogue_(epilogue),
      may_enlarge_(kernel.may_enlarge),
      is_enlarged_(views[kernel.result].shape !=
                   views[definition.first_result(kernel.nodes[0])].shape),
      options_{bias_of(kernel, views), is_enlarged_ ? Epilogue() : epilogue,
               geometry_of(definition.nodes()[kernel.nodes[0]])},
      call_(x, kernel.weight.value(), options_, stream, grid_of(definition, kernel.x_as)) {}

size_t ConvLaunch::float_bytes() const {
  return round_up(call_.result_shape().elements() * sizeof(float), Regions::alignment);
}

size_t ConvLaunch::workspace_bytes(bool most) const {
  const size_t floats = is_enlarged_ || (most && may_enlarge_) ? float_bytes() : 0;
  return floats + (most ? call_.most_workspace_bytes() : call_.workspace_bytes());
}

void ConvLaunch::run(const Context& context, const View& y) const {
  if (!is_enlarged_) return call_.run(context, y);
  const View floats =
      channels_last(context.workspace.data(), DType::float32, call_.result_shape(), y.device);
  call_.run({context.device, context.stream, context.workspace.subspan(float_bytes())}, floats);
  run_pass(context, floats, epilogue_, y);
}

}  // namespace sievelet::graph

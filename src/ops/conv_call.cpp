#include "ops/conv_call.hpp"

#include <iomanip>

#include "core/checks.hpp"
#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"
#include "ops/image.hpp"
#include "plan/conv_plans.hpp"
#include "plan/epilogue_cost.hpp"
#include "plan/kernels.hpp"

namespace sievelet {
namespace {

constexpr int vector_bytes = 16;

bool varies_by_image(const Parameter& parameter) {
  return parameter.array && broadcast_stride(*parameter.array, -4) != 0;
}

/// An `[N]` array as one that broadcasts to `[B, N, OH, OW]`.
View by_channel(const View& vector) { return with_new_axis(with_new_axis(vector, 1), 2); }

}  // namespace

ConvCall::ConvCall(const Operand& x, const Weight& w, const ConvOptions& options,
                   PlannedStream stream, std::optional<StaticGrid> grid)
    : x_(x),
      weight_(w.packed()),
      options_(options),
      device_(facts_of(weight_.device, stream)),
      grid_(grid),
      filter_(checked_filter()),
      windows_(array_of("x", x).shape, {filter_.height, filter_.width}, options.geometry),
      result_shape_(windows_.result_shape(x_values().shape[0], weight_.rows)) {
  check_arguments();
  plan();
}

Filter ConvCall::checked_filter() const {
  if (weight_.filter.is_given()) return weight_.filter;
  if (weight_.pattern == Pattern::column_vectors || !is_byte(weight_.dtype) || weight_.has_gate ||
      weight_.rotation != 0) {
    fail("w is a matrix that is in column vectors, float, gated or rotated; expected one packed ",
         "from an [N, C, R, S] Quantized");
  }
  return {layout().depth, 1, 1};
}

void ConvCall::check_arguments() const {
  const View& x = x_values();
  if (x.device != weight_.device) {
    fail("x is on ", x.device, " and w on ", weight_.device, "; expected them on one device");
  }
  check_operand("x", x_, operand_types, weight_.device);
  if (x.shape[1] != filter_.channels) {
    fail("x has shape ", x.shape, "; expected [B, ", filter_.channels, ", H, W] for w of shape ",
         Shape{weight_.rows, filter_.channels, filter_.height, filter_.width});
  }
  for (const Parameter* parameter : {&x_.scale, &x_.zero_point}) {
    const Shape images{x.shape[0], 1, 1, 1};
    if (parameter->array && broadcast(parameter->array->shape, images) != images) {
      fail("x has a scale or zero_point of shape ", parameter->array->shape,
           "; expected one for the whole, or one for each image (axis=0)");
    }
  }
  const bool is_sparse_matrix = weight_.pattern == Pattern::two_four && !weight_.filter.is_given();
  if (is_sparse_matrix && !(windows_.down.is_identity() && windows_.across.is_identity())) {
    fail("w is a 2:4 matrix, and the convolution has ", describe({1, 1}, options_.geometry),
         "; expected no stride or padding, or w packed from an [N, C, 1, 1] Quantized");
  }
  if (x_.rotation != 0) fail("x has rotation ", x_.rotation, "; expected none for a convolution");
  if (grid_) {
    check_dtype("x, with a scale to quantize it by,", x.dtype, float_types);
    check_dtype("the type to quantize x to", grid_->dtype, byte_types);
    check_grid("x", grid_->scale, grid_->zero_point, grid_->dtype, x.device);
  }
  arguments().check_bias_and_epilogue();
  for_each_array(options_.epilogue, [&](const View& operand) {
    check_broadcasts_to("an operand of the epilogue", operand.shape, result_shape_);
  });
}

bool ConvCall::sums_windows() const {
  return multiplies_ && weight_.needs_token_sums() && !plan_.kernel->centres_weights;
}

bool ConvCall::repeats_scales() const {
  return on_gpu() && result_shape_[0] > 1 && (is_dynamic() || varies_by_image(x_.scale));
}

bool ConvCall::can_read_in_place() const {
  const Images x = images_of(x_values());
  if (!is_byte(x.dtype) || conv_.order.fold_pitch != 0) return false;
  if (!on_gpu()) return x.channel_stride == 1;
  if (layout().is<TwoFourLayout>()) {  // its kernels read the pixels as the rows of one matrix
    Convolution in_place = conv_;
    in_place.x = x;
    if (!is_plain_product(in_place)) return false;
  }
  const auto [least, most] = std::minmax({x.image_stride, x.row_stride, x.pixel_stride});
  return x.is_aligned(vector_bytes) && x.channels % vector_bytes == 0 && least > 0 &&
         most < int64_t{1} << 40;
}

View ConvCall::copy_in(std::byte* workspace) const {
  const View& x = x_values();
  const int32_t channels = conv_.order.channels;
  const DType dtype = grid_ ? grid_->dtype : is_byte(x.dtype) ? x.dtype : DType::int8;
  const Shape shape{x.shape[0], on_gpu() ? round_up(channels, vector_bytes) : channels, x.shape[2],
                    conv_.across.input};
  return channels_last(workspace == nullptr ? nullptr : workspace + places_.copy, dtype, shape,
                       x.device);
}

View ConvCall::per_pixel(std::byte* data, DType dtype) const {
  return {data, dtype, windows_.result_shape(result_shape_[0], 1), weight_.device};
}

View ConvCall::split_sums_in(std::byte* workspace) const {
  const Shape padded = windows_.result_shape(result_shape_[0], round_up(weight_.rows, piece));
  return channels_last(workspace + places_.split_sums, DType::int32, padded, weight_.device)
      .slice(1, 0, weight_.rows);
}

void ConvCall::plan() {
  conv_.order = FilterOrder::of(filter_, device_.architecture);
  conv_.down = windows_.down;
  conv_.across =
      conv_.order.fold_pitch != 0 ? Window::over(windows_.across.output) : windows_.across;
  conv_.zero_point = source_of(zero_point());
  multiplies_ = result_shape_.elements() > 0 && x_values().shape.elements() > 0;
  if (!multiplies_) return;
  copies_ = !can_read_in_place();
  conv_.x = images_of(copies_ ? copy_in(nullptr) : x_values());
  size_ = {.tokens = conv_.pixels(),
           .epilogue_ops = epilogue_ops(options_.epilogue),
           .result_bytes = result_bytes(options_.epilogue, result_shape_)};
  plan_ = plan_convolution(device_, layout(), size_, conv_);
  const int64_t sums = int64_t{size_.tokens} * round_up(weight_.rows, piece);
  places_ = reserve(regions_, copies_, sums_windows(), plan_.splits > 1 ? plan_.splits * sums : 0);
}

ConvCall::Places ConvCall::reserve(Regions& regions, bool copies, bool sums_windows,
                                   int64_t split_sums) const {
  const int64_t pixels = windows_.result_shape(result_shape_[0], 1).elements();
  const int64_t scales = repeats_scales() ? pixels : is_dynamic() ? result_shape_[0] : 0;
  return {.copy = regions.reserve(copies ? copy_in(nullptr).shape.elements() : 0, 1),
          .search = regions.reserve(is_dynamic() ? 1 : 0, quantize_image_workspace(x_values())),
          .scales = regions.reserve(scales, sizeof(float)),
          .window_sums = regions.reserve(sums_windows ? pixels : 0, sizeof(int32_t)),
          .split_sums = regions.reserve(split_sums, sizeof(int32_t))};
}

size_t ConvCall::most_workspace_bytes() const {
  const int64_t sums =
      windows_.result_shape(result_shape_[0], round_up(weight_.rows, piece)).elements();
  Regions regions;
  reserve(regions, true, weight_.needs_token_sums(),
          std::min(max_splits * sums, most_split_sums(facts_of(weight_.device))));
  return regions.workspace_bytes();
}

void ConvCall::set_head(ProgramBuilder& builder, bool exact, std::byte* workspace) const {
  const auto packed = [&](size_t offset, DType dtype) {
    return builder.source(
        by_channel({weight_.data + offset, dtype, {weight_.rows}, weight_.device}));
  };
  Head& head = builder.head(value_pass);
  head.scales = !exact;
  head.columns.scale = packed(layout().quantization.scales, DType::float32);
  if (options_.bias) head.columns.bias = builder.source(by_channel(*options_.bias));
  if (!multiplies_) return;

  std::byte* scales = workspace + places_.scales;
  const View of_images(scales, DType::float32, {result_shape_[0], 1, 1, 1}, weight_.device);
  head.rows.scale = builder.source(repeats_scales() ? per_pixel(scales, DType::float32)
                                   : is_dynamic()   ? of_images
                                   : grid_          ? Parameter(grid_->scale)
                                                    : x_.scale);
  head.corrects_rows = conv_.zero_point.data != nullptr || conv_.zero_point.constant != 0;
  if (head.corrects_rows) {
    head.rows.zero_point = builder.source(zero_point());
    head.columns.sum = packed(layout().quantization.sums, DType::int32);
  }
  head.corrects_columns = sums_windows();
  if (head.corrects_columns) {
    head.rows.sum = builder.source(per_pixel(workspace + places_.window_sums, DType::int32));
    head.columns.zero_point = packed(layout().quantization.zero_points, DType::int32);
  }
}

Convolution ConvCall::prepare(const Context& context, std::byte* workspace) const {
  Convolution conv = conv_;
  std::byte* scales = workspace + places_.scales;
  if (copies_) {
    const ImagePass pass{
        .x = x_values(),
        .to = copy_in(workspace),
        .pads_pixels = on_gpu(),
        .across = windows_.across,
        .fold_pitch = conv.order.fold_pitch,
        .scale = grid_ ? grid_->scale : 1,
        .zero_point = zero_point(),
        .scales = is_dynamic() ? array_at<float>(scales, 0) : nullptr,
        .scale_copies = repeats_scales() ? conv.down.output * conv.across.output : 1};
    pass.run({context.device,
              context.stream,
              {workspace + places_.search, places_.scales - places_.search}});
    conv.x.data = pass.to.data;
  }
  if (const auto& given = x_.scale.array; given && repeats_scales()) {
    const Program repeat = copy_program(*given, per_pixel(scales, DType::float32));
    ActiveBackend(context)->elementwise(context, repeat, {});
  }
  if (sums_windows()) {
    const int32_t folded_taps = filter_.width / conv.order.taps;
    image_backend(context.device)
        .sum_windows(context, conv, filter_.channels * folded_taps,
                     array_at<int32_t>(workspace, places_.window_sums));
  }
  return conv;
}

void ConvCall::run(const Context& context, const View& y) const {
  arguments().check_result(context, y, result_shape_);
  std::byte* workspace = regions_.base_in(context.workspace);
  if (result_shape_.elements() == 0) return;

  // The program is built, and so checked, before anything is written.
  ProgramBuilder builder = ProgramBuilder::of_images(y);
  set_head(builder, y.dtype == DType::int32, workspace);
  builder.append(options_.epilogue);
  const ActiveBackend backend(context);
  if (!multiplies_) return backend->elementwise(context, builder.build(), {});

  const auto multiply = [&](const Program& program) {
    const Convolution conv = prepare(context, workspace);
    const Activations pixels{static_cast<const uint8_t*>(conv.x.data),
                             conv.x.dtype,
                             1,
                             size_.tokens,
                             layout().depth,
                             conv.x.pixel_stride,
                             conv.x.pixel_stride};
    const Product product{plan_, layout(), weight_.data, pixels, 0, true};
    if (plan_.kernel->launch != nullptr) return plan_.kernel->launch(context, product, program);
    image_backend(context.device).convolve(context, product, conv, program);
  };
  if (plan_.splits == 1) return multiply(builder.build({.divides = true}));

  const View sums = split_sums_in(workspace);
  const int64_t pitch = sums.strides[3];
  const Partials partials{builder.source(sums), plan_.splits, size_.tokens * pitch};
  Program store =
      ProgramBuilder(
          {sums.data, sums.dtype, {size_.tokens, layout().features}, {pitch, 1}, sums.device})
          .build();
  store.out.row_stride = pitch;  // even a single row has later splits below it
  multiply(store);
  backend->elementwise(context, builder.build(), partials);
}

std::vector<Plan> ConvCall::candidates() const {
  if (!multiplies_) return {};
  return candidate_plans(device_, layout(), size_, conv_);
}

double ConvCall::microseconds() const {
  if (!multiplies_) return 0;
  const View& x = x_values();
  const double read = static_cast<double>(x.shape.elements()) * size_of(x.dtype);
  const auto copied = static_cast<double>(copy_in(nullptr).shape.elements());
  double total = plan_.microseconds;
  if (is_dynamic()) total += pass_microseconds(device_, read);
  if (copies_) total += pass_microseconds(device_, read + copied);
  if (sums_windows()) total += pass_microseconds(device_, 0.5 * size_.tokens * layout().depth);
  return total;
}

std::string ConvCall::explain() const {
  const View& x = x_values();
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << "conv2d: x " << x.shape << ' ' << x.dtype << ", w "
       << weight_.dtype << " with " << describe({filter_.height, filter_.width}, options_.geometry)
       << ", result " << result_shape_ << ", on " << weight_.device << '\n';
  if (!multiplies_) return text.str() + "there is nothing to multiply\n";

  if (is_dynamic()) text << "pass: finds a scale for each image\n";
  if (copies_) {
    text << "pass: " << (is_byte(x.dtype) ? "copies" : "quantizes") << " x to channels-last bytes"
         << (conv_.order.fold_pitch != 0 ? ", with the taps of a filter row folded into each pixel"
             : is_byte(x.dtype)          ? ", since its channels are not contiguous and aligned"
                                         : "")
         << '\n';
  }
  if (sums_windows()) text << "pass: sums each window, for the weight's zero points\n";
  text << "kernel: " << describe(plan_) << "; predicted " << plan_.microseconds << " us\n"
       << "epilogue: " << (plan_.splits > 1 ? "in the kernel that adds up the splits" : "fused")
       << "\nworkspace: " << workspace_bytes() << " bytes\n";
  for (const Plan& plan : candidates()) {
    text << "  considered: " << describe(plan) << "; " << plan.microseconds << " us\n";
  }
  return text.str();
}

}  // namespace sievelet

#include "ops/rowwise.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/checks.hpp"
#include "core/program_builder.hpp"
#include "core/views.hpp"
#include "ops/active_backend.hpp"

namespace sievelet {
namespace {

bool varies_along_rows(const Parameter& parameter) {
  return parameter.array && parameter.array->shape.rank() > 0 && parameter.array->shape[-1] > 1;
}

const View* pointer_to(const std::optional<View>& view) { return view ? &*view : nullptr; }

/// Fits arrays with any number of leading axes to jobs, which have two. Neighbouring axes merge
/// where every array's strides allow. If more than two remain, the shortest become a loop of jobs.
class JobRunner {
 public:
  JobRunner(RowwiseJob& job, const Shape& shape) : job_(job), shape_(shape) {}

  void bind(RowArray& array, const View* view) {
    if (view == nullptr) return;
    array = {
        .data = view->data, .dtype = view->dtype, .column_stride = broadcast_stride(*view, -1)};
    bound_[count_++] = {&array, view};
  }

  void run(const Context& context) {
    merge_axes();
    const auto axes = std::span(axes_).first(std::max(rank_, 2));
    if (rank_ > 2) std::ranges::sort(axes, std::greater(), &Axis::extent);
    const Axis rows = axes[0];
    const Axis batch = axes[1];
    job_.rows = static_cast<int32_t>(rows.extent);
    job_.batch = static_cast<int32_t>(batch.extent);
    const int64_t jobs = leading(shape_, -1).elements() / (rows.extent * batch.extent);
    const ActiveBackend backend(context);
    for (int64_t index = 0; index < jobs; ++index) {
      for (const auto& [array, view] : bound()) {
        int64_t offset = 0;
        int64_t rest = index;
        for (const Axis& axis : axes.subspan(2)) {
          offset += rest % axis.extent * axis.stride_in(*view);
          rest /= axis.extent;
        }
        array->data = static_cast<std::byte*>(view->data) + offset * size_of(view->dtype);
        array->row_stride = rows.stride_in(*view);
        array->batch_stride = batch.stride_in(*view);
      }
      backend->rowwise(context, job_);
    }
  }

 private:
  struct Bound {
    RowArray* array;
    const View* view;
  };

  struct Axis {
    int innermost = 0;  ///< of the axes that were merged, counted from the end
    int64_t extent = 1;

    [[nodiscard]] int64_t stride_in(const View& view) const {
      return extent == 1 ? 0 : broadcast_stride(view, innermost);
    }
  };

  [[nodiscard]] std::span<const Bound> bound() const { return std::span(bound_).first(count_); }

  void merge_axes() {
    for (int axis = -2; axis >= -shape_.rank(); --axis) {
      if (shape_[axis] == 1) continue;
      const auto continues = [&](const Bound& one) {
        const Axis& inner = axes_[rank_ - 1];
        return broadcast_stride(*one.view, axis) == inner.stride_in(*one.view) * inner.extent;
      };
      if (rank_ == 0 || !std::ranges::all_of(bound(), continues)) axes_[rank_++] = {axis};
      axes_[rank_ - 1].extent *= shape_[axis];
    }
  }

  RowwiseJob& job_;
  const Shape& shape_;
  std::array<Bound, sizeof(RowwiseJob) / sizeof(RowArray)> bound_ = {};
  size_t count_ = 0;
  std::array<Axis, Shape::max_rank> axes_ = {};  ///< the innermost first
  int rank_ = 0;
};

void check_quantized_output(const RowwiseCall& call, Device device) {
  const Quantized& q = call.quantized.value();
  check_output("values", q.values, call.is_dynamic ? DTypes{DType::int8} : operand_types, device,
               call.x.shape);
  check_rotation("x", q.rotation, call.x.shape);
  if (call.is_dynamic) {
    check_output("scales", q.scale.array.value(), {DType::float32}, device,
                 appended(leading(call.x.shape, -1), {1}));
    return;
  }
  check_operand("values", q, operand_types, device);
  if (varies_along_rows(q.scale) || varies_along_rows(q.zero_point)) {
    fail("the scale or zero_point of values varies along the last axis; expected one for the ",
         "whole, or one for each row");
  }
}

}  // namespace

void check_eps(double eps) {
  if (!(eps >= 0) || !std::isfinite(static_cast<float>(eps))) {
    fail("eps is ", eps, "; expected a finite number of at least 0");
  }
}

void check_rotation(std::string_view name, int rotation, const Shape& shape) {
  if (rotation == 0) return;
  if (rotation < 2 || rotation > max_rotation || !std::has_single_bit(unsigned(rotation))) {
    fail("rotation is ", rotation, "; expected a power of two from 2 to ", max_rotation);
  }
  if (shape.rank() == 0 || shape[-1] % rotation != 0) {
    fail(name, " has shape ", shape, "; expected a last axis that is a multiple of the rotation, ",
         rotation);
  }
}

void check_rotated(std::string_view name, const Operand& operand) {
  if (operand.rotation == 0) return;
  const View& values = array_of(name, operand);
  check_dtype(name, values.dtype, byte_types);
  check_rotation(name, operand.rotation, values.shape);
  if (varies_along_rows(operand.scale) || varies_along_rows(operand.zero_point)) {
    fail(name, " has a rotation, and a scale or zero_point that varies along the last axis; ",
         "expected one for the whole, or along other axes");
  }
}

std::string describe_rotation(int rotation) {
  return rotation == 0 ? "no rotation" : join("rotation ", rotation);
}

void RowwiseCall::check(Device device) const {
  check_array("x", x, float_types, device);
  if (x.shape.rank() == 0) fail("x has shape []; expected [..., K]");
  check_extents("x", x.shape);
  check_eps(eps);
  if (!sum_out && !out && !quantized) fail("there is no output; expected out or values");
  if (sum_out && !residual) fail("sum_out is given without a residual; expected both");
  if (quantized) check_quantized_output(*this, device);

  struct Named {
    const char* name;
    const View* view;
    bool in_place = false;  ///< whether an output may be the very same elements
  };
  const View* scales = quantized ? pointer_to(quantized->scale.array) : nullptr;
  const Named floats[] = {{"residual", pointer_to(residual), true},
                          {"up", pointer_to(up), true},
                          {"weight", pointer_to(weight)},
                          {"bias", pointer_to(bias)},
                          {"scale", pointer_to(scale)},
                          {"shift", pointer_to(shift)}};
  const Named others[] = {
      {"x", &x, true},
      {"the scale of values", is_dynamic ? nullptr : scales},
      {"the zero_point of values", quantized ? pointer_to(quantized->zero_point.array) : nullptr}};
  const Named outputs[] = {{"sum_out", pointer_to(sum_out), true},
                           {"out", pointer_to(out), true},
                           {"values", quantized ? &quantized->values : nullptr, true},
                           {"scales", is_dynamic ? scales : nullptr}};
  for (const Named& input : floats) {
    if (input.view == nullptr) continue;
    check_array(input.name, *input.view, float_types, device);
    check_broadcasts_to(input.name, input.view->shape, x.shape);
  }
  if (sum_out) check_output("sum_out", *sum_out, float_types, device, x.shape);
  if (out) check_output("out", *out, float_types, device, x.shape);
  for (const Named& output : outputs) {
    if (output.view == nullptr) continue;
    const auto check_against = [&](std::span<const Named> arrays, bool in_place) {
      for (const Named& array : arrays) {
        if (array.view == nullptr) continue;
        check_apart(array.name, *array.view, *output.view, in_place && array.in_place);
      }
    };
    check_against(floats, output.in_place);
    check_against(others, output.in_place);
    check_against({outputs, &output}, false);
  }
}

void RowwiseCall::run(const Context& context) const {
  // Rows without columns still get their scales.
  if (leading(x.shape, -1).elements() == 0 || (x.shape[-1] == 0 && !is_dynamic)) return;
  RowwiseJob job{.columns = static_cast<int32_t>(x.shape[-1]),
                 .activation = activation ? op_of(*activation) : Op::none,
                 .norm = norm,
                 .eps = static_cast<float>(eps),
                 .is_dynamic = is_dynamic};
  JobRunner runner(job, x.shape);
  runner.bind(job.x, &x);
  runner.bind(job.residual, pointer_to(residual));
  runner.bind(job.up, pointer_to(up));
  runner.bind(job.weight, pointer_to(weight));
  runner.bind(job.bias, pointer_to(bias));
  runner.bind(job.scale, pointer_to(scale));
  runner.bind(job.shift, pointer_to(shift));
  runner.bind(job.sum, pointer_to(sum_out));
  runner.bind(job.out, pointer_to(out));
  if (quantized) {
    job.rotation = quantized->rotation;
    job.static_scale = static_cast<float>(quantized->scale.number);
    job.static_zero_point = static_cast<float>(quantized->zero_point.number);
    runner.bind(job.values, &quantized->values);
    runner.bind(job.scales, pointer_to(quantized->scale.array));
    runner.bind(job.zero_points, pointer_to(quantized->zero_point.array));
  }
  runner.run(context);
}

}  // namespace sievelet

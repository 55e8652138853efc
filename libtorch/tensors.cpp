#include "tensors.hpp"

#include <torch/csrc/stable/ops.h>

#include <array>
#include <mutex>
#include <unordered_map>

#include "core/views.hpp"
#include "ops/along_axes.hpp"
#include "ops/layout_text.hpp"

namespace sievelet::libtorch {
namespace {

constexpr std::array<std::pair<DType, ScalarType>, 9> types = {{
    {DType::float16, ScalarType::Half},
    {DType::bfloat16, ScalarType::BFloat16},
    {DType::float32, ScalarType::Float},
    {DType::int8, ScalarType::Char},
    {DType::uint8, ScalarType::Byte},
    {DType::int32, ScalarType::Int},
    {DType::int64, ScalarType::Long},
    {DType::float64, ScalarType::Double},
    {DType::boolean, ScalarType::Bool},
}};

DType dtype_of(ScalarType type) {
  for (const auto& [ours, theirs] : types) {
    if (theirs == type) return ours;
  }
  fail_type("a tensor is ", toString(type), "; expected bool, int8, uint8, int32, int64 or floats ",
            "of 16 bits or more");
}

int32_t code_of(DType dtype) {
  const ScalarType type =
      std::ranges::find(types, dtype, &decltype(types)::value_type::first)->second;
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

Tensor empty_like(const View& like) {
  const bool is_cuda = like.device.is_cuda();
  AtenTensorHandle made = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      like.shape.rank(), like.shape.begin(), like.strides.begin(), code_of(like.dtype),
      is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      is_cuda ? like.device.index : 0, &made));
  return Tensor(made);
}

/// A package's constants on the CPU lie wherever `malloc` put them. Such a weight moves, once.
View aligned_view_of(const Tensor& bytes) {
  if (bytes.is_cuda()) return view_of(bytes);
  static std::mutex moving;
  const std::scoped_lock lock(moving);
  if (reinterpret_cast<std::uintptr_t>(bytes.data_ptr()) % least_weight_alignment != 0) {
    using torch::stable::detail::from;
    std::array stack = {from(bytes), from(torch::stable::clone(bytes))};
    TORCH_ERROR_CODE_CHECK(
        torch_call_dispatcher("aten::set_data", "", stack.data(), TORCH_ABI_VERSION));
  }
  return view_of(bytes);
}

}  // namespace

DType Arguments::take_dtype() { return dtype_of(take<ScalarType>()); }

std::optional<DType> Arguments::take_optional_dtype() {
  const auto type = take<std::optional<ScalarType>>();
  return type ? std::optional(dtype_of(*type)) : std::nullopt;
}

View view_of(const Tensor& tensor) {
  View view;
  view.data = tensor.data_ptr();
  view.dtype = dtype_of(tensor.scalar_type());
  for (const int64_t extent : tensor.sizes()) view.shape.push_back(extent);
  for (const int64_t stride : tensor.strides()) view.strides.push_back(stride);
  if (tensor.is_cuda()) {
    view.device = Device::cuda(tensor.get_device_index());
  } else if (!tensor.is_cpu()) {
    fail_type("a tensor is on another kind of device; expected a CPU or CUDA one");
  }
  return view;
}

std::optional<View> view_of(const OptionalTensor& tensor) {
  return tensor ? std::optional(view_of(*tensor)) : std::nullopt;
}

Parameter either(const OptionalTensor& tensor, double number) {
  return tensor ? Parameter(view_of(*tensor)) : Parameter(number);
}

Quantized Parameters::of(const View& values, int64_t rotation) const {
  return {values, along_axes("scale", either(scales, scale), values.shape, axes),
          along_axes("zero_point", either(zero_points, zero_point), values.shape, axes),
          static_cast<int>(rotation)};
}

Weight WeightArguments::weight() const {
  // Reading the text takes longer than launching a kernel. A model has few different ones.
  thread_local std::unordered_map<std::string, Weight> known;
  auto found = known.find(layout);
  if (found == known.end()) found = known.emplace(layout, read_layout(layout)).first;
  return weight_over(found->second, aligned_view_of(bytes));
}

Result::Result(const View& like) : tensor(empty_like(like)), view(like) {
  view.data = tensor.data_ptr();
}

Result::Result(Device device, DType dtype, const Shape& shape)
    : Result(View(nullptr, dtype, shape, device)) {}

Result Result::image(Device device, DType dtype, const Shape& shape) {
  const Shape strides = row_major_strides({shape[0], shape[2], shape[3], shape[1]});
  return Result(View(nullptr, dtype, shape, {strides[0], 1, strides[1], strides[2]}, device));
}

void* stream_of(Device device) {
  void* stream = nullptr;
  if (device.is_cuda()) {
#ifdef USE_CUDA
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
#else
    fail("a tensor is on ", device, "; expected the CPU, since this library was built against a ",
         "PyTorch without CUDA");
#endif
  }
  return stream;
}

Scratch::Scratch(Device device, size_t bytes) : context_{device, stream_of(device)} {
  if (bytes == 0) return;
  const View& memory = memory_.emplace(device, DType::uint8, Shape{int64_t(bytes)}).view;
  context_.workspace = {static_cast<std::byte*>(memory.data), bytes};
}

}  // namespace sievelet::libtorch

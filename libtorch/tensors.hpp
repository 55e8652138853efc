// PyTorch's tensors, through its stable ABI.
#pragma once

#include "core/errors.hpp"
#include "operators.hpp"
#include "sievelet/context.hpp"
#include "sievelet/operand.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::libtorch {

View view_of(const Tensor& tensor);
std::optional<View> view_of(const OptionalTensor& tensor);

/// A schema has no unions, so this is two arguments. The number counts where there is no tensor.
Parameter either(const OptionalTensor& tensor, double number);

/// The scale and zero point of a quantized array, as five arguments.
struct Parameters {
  Arguments& in;
  OptionalTensor scales = in.take<OptionalTensor>();
  double scale = in.take<double>();
  OptionalTensor zero_points = in.take<OptionalTensor>();
  double zero_point = in.take<double>();
  Integers axes = in.take<Integers>();

  [[nodiscard]] Quantized of(const View& values, int64_t rotation = 0) const;
};

/// A weight, as two arguments.
struct WeightArguments {
  Arguments& in;
  Tensor bytes = in.take<Tensor>();
  std::string layout = in.take<std::string>();

  [[nodiscard]] Weight weight() const;
};

/// A new tensor from PyTorch's allocator.
struct Result {
  Result(Device device, DType dtype, const Shape& shape);
  explicit Result(const View& like);
  /// `[B, C, H, W]`, with the channels last in memory.
  static Result image(Device device, DType dtype, const Shape& shape);

  Tensor tensor;
  View view;
};

/// PyTorch's current stream on the device.
void* stream_of(Device device);

/// A context on that stream, with a workspace from PyTorch's allocator.
class Scratch {
 public:
  explicit Scratch(Device device, size_t bytes = 0);

  operator const Context&() const { return context_; }

 private:
  std::optional<Result> memory_;
  Context context_;
};

template <class Choice>
Choice choose(const char* name, std::string_view given,
              std::initializer_list<std::pair<std::string_view, Choice>> choices) {
  for (const auto& [spelling, choice] : choices) {
    if (spelling == given) return choice;
  }
  fail(name, " is '", given, "'; expected a name such as '", choices.begin()->first, "'");
}

}  // namespace sievelet::libtorch

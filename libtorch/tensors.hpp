// PyTorch's tensors and operator arguments, through its stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.hpp"
#include "sievelet/context.hpp"
#include "sievelet/operand.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::libtorch {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using Integers = std::vector<int64_t>;
using Library = torch::stable::detail::StableLibrary;
using ScalarType = torch::headeronly::ScalarType;

/// An operator's arguments. Each must be taken once, in the order of the schema.
class Arguments {
 public:
  Arguments(StableIValue* stack, bool is_coded) : next_(stack), is_coded_(is_coded) {}

  template <class T>
  T take() {
    using torch::stable::detail::to;
    if constexpr (std::is_same_v<T, Integers> || std::is_same_v<T, std::vector<OptionalTensor>>) {
      if (is_coded_) return to<std::optional<T>>(*next_++).value_or(T());
    }
    return to<T>(*next_++);
  }
  DType take_dtype();
  std::optional<DType> take_optional_dtype();

 private:
  StableIValue* next_;
  bool is_coded_;
};

/// That of the overload `coded`, which packages call: a type is its number, and a list of integers
/// or of optional tensors may be absent.
std::string coded_signature(std::string signature);

/// `Call` is an aggregate whose first member is the `Arguments`, whose other members take their
/// values from those, and whose `run` gives the result.
template <class Call, bool IsCoded>
void boxed(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  Arguments arguments(stack, IsCoded);
  const Call call{arguments};
  if constexpr (std::is_void_v<decltype(call.run())>) {
    call.run();
  } else {
    stack[0] = torch::stable::detail::from(call.run());
  }
}

template <class Call>
void define(Library& schemas, Library& kernels, const std::string& name,
            const std::string& signature) {
  schemas.def((name + signature).c_str());
  kernels.impl(name.c_str(), boxed<Call, false>);
  if (signature.find("ScalarType") == std::string::npos) return;
  schemas.def((name + ".coded" + coded_signature(signature)).c_str());
  kernels.impl((name + ".coded").c_str(), boxed<Call, true>);
}

void define_products(Library& schemas, Library& kernels);
void define_quantizing(Library& schemas, Library& kernels);
void define_images(Library& schemas, Library& kernels);
void define_boxes(Library& schemas, Library& kernels);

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

// Defining an operator, and the two ways that it is called: by PyTorch's dispatcher, or straight
// from a package's code.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.hpp"
#include "sievelet/view.hpp"

namespace sievelet::libtorch {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using Integers = std::vector<int64_t>;
using Library = torch::stable::detail::StableLibrary;
using ScalarType = torch::headeronly::ScalarType;

/// A direct call's arguments, as python/sievelet/torch/_direct_calls.py lays them out.
struct DirectArguments {
  std::span<const double> numbers;
  std::span<const char* const> texts;
  std::span<const AtenTensorHandle> tensors;  ///< borrowed: the inputs, then those for the results

  template <class T>
  T take() {
    if constexpr (std::is_same_v<T, Tensor>) {
      AtenTensorHandle own = nullptr;
      TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(next(tensors), &own));
      return Tensor(own);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return next(texts);
    } else if constexpr (std::is_same_v<T, ScalarType>) {
      return torch::stable::detail::to<T>(torch::stable::detail::from(take<int32_t>()));
    } else if constexpr (std::is_arithmetic_v<T>) {
      return static_cast<T>(next(numbers));
    } else if constexpr (std::ranges::range<T>) {
      const auto count = take<size_t>();
      T items;
      items.reserve(count);
      while (items.size() < count) items.push_back(take<typename T::value_type>());
      return items;
    } else {
      return take<bool>() ? T(take<typename T::value_type>()) : std::nullopt;
    }
  }

  void give(const Tensor& result);
  void give(const Tensors& results);

 private:
  template <class T>
  static T next(std::span<const T>& items) {
    if (items.empty()) fail("a call lacks arguments; expected a package made by this release");
    return std::exchange(items, items.subspan(1)).front();
  }
};

/// An operator's arguments. Each must be taken once, in the order of the schema.
class Arguments {
 public:
  Arguments(StableIValue* stack, bool is_coded) : next_(stack), is_coded_(is_coded) {}
  explicit Arguments(DirectArguments& direct) : direct_(&direct) {}

  template <class T>
  T take() {
    using torch::stable::detail::to;
    if (direct_ != nullptr) return direct_->take<T>();
    if constexpr (std::is_same_v<T, Integers> || std::is_same_v<T, std::vector<OptionalTensor>>) {
      if (is_coded_) return to<std::optional<T>>(*next_++).value_or(T());
    }
    return unboxed<T>(*next_++);
  }
  DType take_dtype();
  std::optional<DType> take_optional_dtype();

 private:
  template <class T>
  static T unboxed(StableIValue value) {
    return torch::stable::detail::to<T>(value);
  }

  DirectArguments* direct_ = nullptr;
  StableIValue* next_ = nullptr;
  bool is_coded_ = false;
};

// PyTorch 2.11's own conversion leaks a copy of each string.
template <>
std::string Arguments::unboxed(StableIValue value);
template <>
std::optional<std::string> Arguments::unboxed(StableIValue value);
template <>
std::vector<std::string> Arguments::unboxed(StableIValue value);

/// That of the overload `coded`, which packages call: a type is its number, and a list of integers
/// or of optional tensors may be absent.
std::string coded_signature(std::string signature);

/// `Call` is an aggregate whose first member is the `Arguments`, whose other members take their
/// values from those, and whose `run` gives the result.
template <class Call, class Give>
void run_call(Arguments arguments, const Give& give) {
  const Call call{arguments};
  if constexpr (std::is_void_v<decltype(call.run())>) {
    call.run();
  } else {
    give(call.run());
  }
}

template <class Call, bool IsCoded>
void boxed(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  run_call<Call>({stack, IsCoded},
                 [=](const auto& result) { stack[0] = torch::stable::detail::from(result); });
}

void define_direct(const std::string& name, void (*kernel)(DirectArguments&));

template <class Call>
void define(Library& schemas, Library& kernels, const std::string& name,
            const std::string& signature) {
  define_direct(name, [](DirectArguments& direct) {
    run_call<Call>(Arguments(direct), [&](const auto& result) { direct.give(result); });
  });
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

}  // namespace sievelet::libtorch

// The arguments that `product` and `conv2d` have in common.
#pragma once

#include "sievelet/linear.hpp"
#include "tensors.hpp"

namespace sievelet::libtorch {

/// Not a `std::string`, which might be initialized after the operators are defined.
inline constexpr const char* product_schema =
    "Tensor x, Tensor? bias, ScalarType? dtype, str[] epilogue, Tensor?[] operands, "
    "float[] constants, Tensor? scales=None, float scale=1.0, Tensor? zero_points=None, "
    "float zero_point=0.0, int[] axes=[]";

struct ProductInputs {
  Arguments& in;
  Tensor x = in.take<Tensor>();
  OptionalTensor bias = in.take<OptionalTensor>();
  std::optional<DType> dtype = in.take_optional_dtype();
  std::vector<std::string> ops = in.take<std::vector<std::string>>();
  std::vector<OptionalTensor> operands = in.take<std::vector<OptionalTensor>>();
  std::vector<double> constants = in.take<std::vector<double>>();
  Parameters parameters{in};

  [[nodiscard]] Operand operand(int64_t rotation = 0) const;
  [[nodiscard]] Epilogue epilogue() const;
};

Activation activation_named(std::string_view name);

}  // namespace sievelet::libtorch

// Whether a step can join an epilogue. The chain is checked and lowered as a call would do it, with
// the most awkward arrays of the given ranks, so the rule cannot drift from the real limits.
#include <algorithm>

#include "core/checks.hpp"
#include "core/program_builder.hpp"

namespace sievelet {
namespace {

using Kind = Epilogue::Step::Kind;

/// An array no two of whose axes merge.
View scattered(DType dtype, int rank) {
  View view;
  view.dtype = dtype;
  for (int axis = 0; axis < rank; ++axis) {
    view.shape.push_back(2);
    view.strides.push_back(axis + 1);
  }
  return view;
}

Operand with_scattered_arrays(Operand operand, int rank) {
  for (Parameter* part : {&operand.values, &operand.scale, &operand.zero_point}) {
    if (!part->array) continue;
    // A vector lies along the rows of a kernel that works on the transposed result.
    const int own = part->array->shape.rank();
    *part = scattered(part->array->dtype, std::min(own == 1 ? 2 : own, rank));
  }
  return operand;
}

void check_step(const Epilogue::Step& step) {
  const auto& [values, scale, zero_point, rotation] = with_scattered_arrays(step.operand, 0);
  if (values.array) check_dtype("the operand", values.array->dtype, operand_types);
  if (step.kind == Kind::quantize) check_grid("quantize", scale, zero_point, step.dtype, {});
}

void lower(Epilogue chain, int rank) {
  for (Epilogue::Step& step : chain.steps()) {
    step.operand = with_scattered_arrays(step.operand, rank);
  }
  const View floats = scattered(DType::float32, rank);
  ProgramBuilder builder(floats);
  // What comes before the chain: a product's sums and its three terms for each token, or the
  // quantized array that a pass starts from.
  builder.source(floats);
  builder.assign(Quantized{floats, floats, floats});
  builder.append(chain);
}

}  // namespace

std::optional<std::string> Epilogue::refusal(const Step& step, int rank) const {
  try {
    const Epilogue longer = then(step);
    check_step(step);
    lower(longer, rank);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace sievelet

// A graph's passes over single elements. They run along the channels of a channels-last result.
#pragma once

#include "sievelet/context.hpp"
#include "sievelet/epilogue.hpp"

namespace sievelet::graph {

void run_pass(const Context& context, const Operand& x, const Epilogue& steps, const View& y);

/// `quantize_dynamic`.
void find_scales_and_quantize(const Context& context, const View& x, Operand q);

/// Of any type.
void copy(const Context& context, const View& from, const View& to);

template <class Visit>
void for_each_array(Operand& operand, Visit visit) {
  for (Parameter* part : {&operand.values, &operand.scale, &operand.zero_point}) {
    if (part->array) visit(*part->array);
  }
}

}  // namespace sievelet::graph

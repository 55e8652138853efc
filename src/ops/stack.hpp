// Weights stacked in one buffer. Each is a window on the stack's rows, and so is a run of them, so
// layers that read the same input can become one product with no second copy of any weight.
#pragma once

#include <vector>

#include "ops/weight.hpp"

namespace sievelet {

/// What weights must have in common to be stacked, or nothing for one that cannot be.
std::optional<Weight> stack_kind(const Weight& weight);

/// The rows of weights of one kind, one after the other. Synchronous.
Weight stack(const std::vector<Weight>& members, const Allocate& allocate);

/// `rows` of a stack, from `first` rows after the start of `weight`; the caller knows that they are
/// there. With `gated`, the second half is the gate of the first. Nothing if the format cannot be
/// cut so.
std::optional<Weight> window(const Weight& weight, int64_t first, int64_t rows, bool gated);

}  // namespace sievelet

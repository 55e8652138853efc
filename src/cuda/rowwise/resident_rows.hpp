#pragma once

#include "plan/rowwise.hpp"
#include "sievelet/context.hpp"

namespace sievelet::cuda {

/// Launches the fast row kernel, if the job's types, alignment and width allow it. Returns whether
/// they do.
bool try_resident_rows(const Context& context, const RowwiseJob& job);

}  // namespace sievelet::cuda

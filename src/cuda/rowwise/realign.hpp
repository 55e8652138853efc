#pragma once

#include "core/program.hpp"
#include "sievelet/context.hpp"

namespace sievelet::cuda {

/// Runs a program that only copies contiguous rows, from any address to aligned rows. Returns
/// false, having done nothing, for any other program.
bool realign_rows(const Context& context, const Program& program);

}  // namespace sievelet::cuda

#pragma once

#include "sievelet/context.hpp"
#include "sievelet/view.hpp"

namespace sievelet {

/// For checked float arrays of one type and shape. It computes in float32.
void softmax(const Context& context, const View& x, int axis, const View& y);

}  // namespace sievelet

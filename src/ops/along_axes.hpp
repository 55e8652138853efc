// Scales and zero points as Python and PyTorch give them: with an axis for each that they vary
// along.
#pragma once

#include <span>

#include "sievelet/operand.hpp"

namespace sievelet {

Shape extents_along(const Shape& shape, std::span<const int64_t> axes);

/// `given`, so that it broadcasts to values of `shape`.
Parameter along_axes(const char* name, const Parameter& given, const Shape& shape,
                     std::span<const int64_t> axes);

}  // namespace sievelet

// A weight as a traced graph holds it: bytes, which several may share, and a line of text.
#pragma once

#include <string>

#include "sievelet/weight.hpp"

namespace sievelet {

/// All that a weight is beside its bytes. Only this version reads it.
std::string layout_of(const Weight& weight);

/// A weight with no bytes, to read facts from and to put over a buffer.
Weight read_layout(const std::string& layout);

/// What PyTorch aligns its allocations and a package's constants on a GPU to. It is enough for
/// every kernel's loads.
constexpr size_t least_weight_alignment = 64;

Weight weight_over(const Weight& weight, const View& bytes);

}  // namespace sievelet

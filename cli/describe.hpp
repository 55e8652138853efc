// How the commands spell what is in a file.
#pragma once

#include <iomanip>

#include "core/errors.hpp"
#include "sievelet/weight.hpp"

namespace sievelet::cli {

/// Such as "int8, 25.0% kept in vectors of 32".
inline std::string format_of(const Weight& weight) {
  const std::string pattern = weight.vector() == dense_vector
                                  ? weight.pattern() == Pattern::dense ? "dense" : "2:4"
                                  : join(std::fixed, std::setprecision(1), 100 * weight.density(),
                                         "% kept in vectors of ", weight.vector());
  return join(weight.dtype(), ", ", pattern,
              weight.rotation() == 0 ? "" : join(", rotation ", weight.rotation()),
              weight.has_gate() ? ", gated" : "");
}

}  // namespace sievelet::cli

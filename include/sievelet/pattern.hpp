#pragma once

#include <cstdint>

namespace sievelet {

/// Which entries of an `[N, K]` weight may be other than zero.
enum class Pattern : std::uint8_t {
  dense,
  column_vectors,  ///< each strip of rows keeps some columns; CSR is strips of one row
  two_four,        ///< 2:4, in which a row keeps two of every four columns
};

}  // namespace sievelet

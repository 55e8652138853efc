// The passes that bring activations into the form that a product kernel reads.
#pragma once

#include <algorithm>

#include "core/grid.hpp"
#include "plan/product.hpp"

namespace sievelet {

/// Copies each matrix of `from` to `to` with its rows and columns exchanged. The rows of `to` start
/// at multiples of 16 bytes, and the padding between them may be written.
struct Transposition {
  Activations from;  ///< its rows may start anywhere
  uint8_t* to;
  int64_t row_bytes;
  int64_t matrix_bytes;
};

/// Quantizes each token of float activations to symmetric int8, with a scale of its own. The tokens
/// are the rows of one matrix, or the columns of a batch, whose rows may then start anywhere. `to`
/// is padded as for a `Transposition`.
struct TokenQuantization {
  Activations from;
  uint8_t* to;
  int64_t row_bytes;
  int64_t matrix_bytes;
  float* scales;
  bool transposes;
};

/// How many parts each group is cut into, so that a few large groups still fill a GPU.
inline int64_t range_parts(const GridSearch& search) {
  const bool by_thread = search.groups.inner_stride() == 1;
  const int64_t workers = by_thread ? 1 << 18 : 1 << 13;
  const int64_t least_members = by_thread ? 16 : 1024;
  return std::clamp<int64_t>(workers / std::max<int64_t>(1, search.groups.count), 1,
                             std::max<int64_t>(1, search.members.count / least_members));
}

/// The most ranges that a search of this many elements keeps. Groups of one part keep none.
inline int64_t most_ranges(int64_t elements) { return std::min<int64_t>(1 << 18, elements / 16); }

}  // namespace sievelet

// A weight on the host, on its way into a buffer or out of one.
#pragma once

#include <optional>
#include <vector>

#include "matrix/rows.hpp"
#include "sievelet/weight.hpp"

namespace sievelet {

/// uint8 values and their zero points are stored this much lower, as int8.
constexpr int stored_shift(DType dtype) { return dtype == DType::uint8 ? 128 : 0; }

/// The weight or its gate.
struct Projection {
  int64_t first_row = 0;  ///< in the layout
  HostArray values = {};  ///< `[N, K]`; empty for a sparse matrix that was never spelled out
  std::vector<float> scales = {};
  std::vector<int32_t> zero_points = {};
  std::optional<Matrix> strips = {};  ///< in place of `values`; integers less their zero point
};

/// The strips, scales and zero points of a sparse weight, or of its gate. Synchronous.
Projection sparse_projection(const Weight& weight, bool gate);

/// The inverse, for strips that `check_matrix` has passed. `placement` gives the device and buffer.
Weight pack_sparse(DType dtype, Projection weight, std::optional<Projection> gate,
                   const PackOptions& placement);

}  // namespace sievelet

// Sparse weights to and from the logical form in which files hold them.
#pragma once

#include "sievelet/weight.hpp"
#include "weights/format.hpp"

namespace sievelet {

using weights::Projection;

/// The strips, scales and zero points of a sparse weight, or of its gate. Synchronous.
Projection sparse_projection(const Weight& weight, bool gate);

/// The inverse, for strips that `check_matrix` has passed. `placement` gives the device and buffer.
Weight pack_sparse(DType dtype, Projection weight, std::optional<Projection> gate,
                   const PackOptions& placement);

}  // namespace sievelet

// The launchers that the table of kernels names. The back ends define them.
#pragma once

#include "core/program.hpp"
#include "plan/product.hpp"
#include "sievelet/context.hpp"

namespace sievelet {

using ProductLauncher = void(const Context& context, const Product& product,
                             const Program& program);

namespace cpu {
ProductLauncher dense, sparse, sparse_by_token;
}  // namespace cpu

namespace cuda {
ProductLauncher dense_sm80, dense_persistent, dense_cluster;
ProductLauncher two_four_sm80, two_four_persistent, two_four_cluster;
ProductLauncher bands_sm80, bands_sm90, bands_direct, bands_small, gather_sm90, gather_int8;
ProductLauncher csr, csr_balanced;
}  // namespace cuda

}  // namespace sievelet

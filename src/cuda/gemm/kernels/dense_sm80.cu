// The dense int8 product with `cp.async` and `mma.sync`.
#include "cuda/gemm/sm80_kernel.cuh"
#include "cuda/kernels.hpp"

namespace sievelet::cuda {

void dense_sm80(const Context& context, const Product& product, const Program& program) {
  sm80::launch_tiles<sm80::DenseWarp>(context, product, program);
}

}  // namespace sievelet::cuda

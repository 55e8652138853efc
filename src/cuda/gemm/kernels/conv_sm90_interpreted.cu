// Convolution on Hopper with any epilogue. It takes as long to compile as the fused kernels do.
#include "cuda/gemm/epilogue/dense_interpreted.cuh"
#include "cuda/gemm/mainloop/conv_sm90.cuh"

namespace sievelet::cuda {

void conv_sm90_interpreted(const Context& context, const ConvLoads& loads, const Product& product,
                           const Program& program) {
  launch_sm90<ConvMainloop<true, true>, InterpretedDenseEpilogue>(context, loads, {}, product,
                                                                  program);
}

}  // namespace sievelet::cuda

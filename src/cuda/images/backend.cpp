#include "cuda/images/kernels.hpp"
#include "plan/kernels.hpp"

namespace sievelet::cuda {
namespace {

void convolve(const Context& context, const Product& product, const Convolution& conv,
              const Program& program) {
  const bool for_hopper = product.plan.kernel->devices == Kernel::Devices::sm90;
  (for_hopper ? conv_sm90 : conv_sm80)(context, product, conv, program);
}

}  // namespace

const ImageBackend& image_backend() {
  static constexpr ImageBackend gpu = {convolve,     sum_windows,  max_pool,
                                       average_pool, find_reaches, copy_images};
  return gpu;
}

}  // namespace sievelet::cuda

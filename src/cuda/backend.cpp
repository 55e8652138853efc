#include "core/errors.hpp"
#include "cuda/kernels.hpp"
#include "plan/images.hpp"

namespace sievelet::cuda {

const Backend& backend() {
  static constexpr Backend gpu = {elementwise,      transpose, quantize_tokens, sum_rows,
                                  find_grids,       suppress,  list_selections, softmax,
                                  quantize_columns, rowwise};
  return gpu;
}

const ImageBackend& image_backend() { fail("convolution and pooling have no GPU kernels yet"); }

}  // namespace sievelet::cuda

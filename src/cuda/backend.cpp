#include "cuda/kernels.hpp"

namespace sievelet::cuda {

const Backend& backend() {
  static constexpr Backend gpu = {elementwise,      transpose, quantize_tokens, sum_rows,
                                  find_grids,       suppress,  list_selections, softmax,
                                  quantize_columns, rowwise};
  return gpu;
}

}  // namespace sievelet::cuda

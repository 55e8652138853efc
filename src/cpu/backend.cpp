#include "core/nms_job.hpp"
#include "cpu/kernels.hpp"

namespace sievelet::cpu {
namespace {

void list_selections(const Context&, const Selections& selections) {
  int64_t before = 0;
  for (int32_t list = 0; list < selections.lists; ++list) {
    for (int32_t slot = 0; slot < selections.max_out; ++slot) selections.write(list, slot, before);
    before += selections.counts[list];
  }
  *selections.total = before;
}

}  // namespace

const Backend& backend() {
  static constexpr Backend host = {elementwise, transpose, quantize_tokens, sum_rows,
                                   find_grids,  suppress,  list_selections, softmax,
                                   nullptr,     rowwise};
  return host;
}

}  // namespace sievelet::cpu

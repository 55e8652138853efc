#include <hwy/targets.h>
#include <omp.h>

#include <atomic>
#include <fstream>

#include "core/errors.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"
#include "formats/text.hpp"

namespace sievelet {
namespace {

std::atomic<int> chosen_threads = 0;

void multiply(const Context&, const Product& product, const Program& program) {
  if (product.plan.kernel == Kernel::cpu_dense) return cpu::dense(product, program);
  (product.plan.kernel == Kernel::cpu_sparse_by_token ? cpu::sparse_by_token : cpu::sparse)(
      product, program);
}

void list_selections(const Context&, const Selections& selections) {
  int64_t before = 0;
  for (int32_t list = 0; list < selections.lists; ++list) {
    for (int32_t slot = 0; slot < selections.max_out; ++slot) selections.write(list, slot, before);
    before += selections.counts[list];
  }
  *selections.total = before;
}

std::string processor_model() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) {
      return std::string(formats::trimmed(std::string_view(line).substr(line.find(':') + 1)));
    }
  }
  return "CPU";
}

}  // namespace

void set_num_threads(int threads) {
  constexpr int most = 1024;
  if (threads < 1 || threads > most) fail("threads is ", threads, "; expected 1 to ", most);
  chosen_threads = threads;
}

int cpu::thread_limit() {
  return chosen_threads > 0 ? chosen_threads.load() : omp_get_max_threads();
}

void cpu::limit_to_avx2(bool limits) { hwy::DisableTargets(limits ? HWY_AVX2 - 1 : 0); }

std::string cpu::describe() {
  return join(processor_model(), ", ", hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()),
              " kernels, ", thread_limit(), thread_limit() == 1 ? " thread" : " threads");
}

const Backend& cpu::backend() {
  static constexpr Backend host = {multiply, elementwise, transpose, quantize_tokens,
                                   sum_rows, find_grids,  suppress,  list_selections};
  return host;
}

}  // namespace sievelet

// What the processor offers, and which of its instructions calls may use.
#include <hwy/targets.h>

#if HWY_ARCH_X86
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <atomic>
#include <fstream>

#include "core/errors.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"
#include "formats/text.hpp"

namespace sievelet {
namespace {

std::atomic<bool> allows_dot_products = true;

/// Highway's targets that can use VNNI or `sdot` on this processor, which Highway 1.0 does not say.
/// Highway gives better targets lower bits, so a range also covers those that later releases add.
int64_t targets_with_dot_products() {
#if HWY_ARCH_X86
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool wide = __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (c & bit_AVX512VNNI) != 0;
  const bool narrow = __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
  constexpr int64_t avx512_and_later = 2 * HWY_AVX3 - 1;
  return (wide ? avx512_and_later : 0) | (narrow ? HWY_AVX2 : 0);
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
  constexpr int64_t neon_and_later = 2 * HWY_NEON - 1;
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? neon_and_later : 0;
#else
  return 0;
#endif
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

bool cpu::has_dot_products(int64_t target) {
  static const int64_t targets = targets_with_dot_products();
  return allows_dot_products && (targets & target) != 0;
}

void cpu::allow_dot_products(bool allows) { allows_dot_products = allows; }

void cpu::limit_to_avx2(bool limits) {
  hwy::DisableTargets(limits ? HWY_AVX2 - 1 : 0);
  allow_dot_products(!limits);
}

std::string cpu::describe() {
  const int64_t target = hwy::SupportedAndGeneratedTargets().front();
  return join(processor_model(), ", ", hwy::TargetName(target), " kernels",
              has_dot_products(target) ? " with int8 dot products, " : ", ", thread_limit(),
              thread_limit() == 1 ? " thread" : " threads");
}

}  // namespace sievelet

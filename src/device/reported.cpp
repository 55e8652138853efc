#include "device/reported.hpp"

#include <algorithm>

namespace sievelet {

DeviceFacts facts_from(const ReportedGpu& gpu, Architecture architecture) {
  constexpr int typical_kilohertz = 1'500'000;
  constexpr int typical_l2_bytes = 4 << 20;
  constexpr int least_shared_bytes = 99 << 10;  // that any GPU from compute capability 8.0 has
  // Memory feeds an SM 2.5 bytes per clock on an L4, and 13 on an H100 or a Jetson Orin.
  constexpr double typical_bytes_per_sm_clock = 8;

  const auto or_else = [](int reported, int typical) { return reported > 0 ? reported : typical; };
  const int sms = std::max(gpu.sms, 1);
  const double kilohertz = or_else(gpu.kilohertz, typical_kilohertz);
  const bool knows_memory = gpu.memory_bus_bits > 0 && gpu.memory_kilohertz > 0;
  const double bytes_per_memory_clock = 2.0 * gpu.memory_bus_bits / 8;
  return {.architecture = architecture,
          .name = gpu.name,
          .capability = gpu.capability,
          .sms = sms,
          .shared_bytes = or_else(gpu.shared_bytes, least_shared_bytes),
          .l2_bytes = or_else(gpu.l2_bytes, typical_l2_bytes),
          .bytes_per_clock = knows_memory
                                 ? bytes_per_memory_clock * gpu.memory_kilohertz / kilohertz
                                 : typical_bytes_per_sm_clock * sms,
          .clocks_per_us = kilohertz / 1000,
          .max_cluster = architecture == Architecture::sm90 ? std::min(sms, 16) : 1};
}

}  // namespace sievelet

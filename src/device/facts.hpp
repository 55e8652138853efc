#pragma once

#include <string>

#include "sievelet/device.hpp"

namespace sievelet {

/// Which kernels a device runs.
enum class Architecture : std::uint8_t { cpu, sm80, sm90 };

/// All that the planner knows of a device.
struct DeviceFacts {
  Architecture architecture = Architecture::cpu;
  std::string name = {};
  int capability = 0;    ///< 90 for compute capability 9.0
  int sms = 1;           ///< or a CPU's threads
  int shared_bytes = 0;  ///< the most that one block may have
  int l2_bytes = 0;
  double bytes_per_clock = 0;  ///< from device memory, for all SMs together
  double clocks_per_us = 0;
  int max_cluster = 16;  ///< the most blocks that a cluster may have, where each takes a whole SM
};

/// Throws if the device does not exist, or this build cannot run on it.
const DeviceFacts& facts_of(Device device);

}  // namespace sievelet

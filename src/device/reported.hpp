// From what a driver says of a GPU to facts that the planner can rely on.
#pragma once

#include "device/facts.hpp"

namespace sievelet {

/// Drivers for GPUs that share the host's memory leave some of these at 0.
struct ReportedGpu {
  std::string name;
  int capability = 0;
  int sms = 0;
  int shared_bytes = 0;
  int l2_bytes = 0;
  int kilohertz = 0;
  int memory_kilohertz = 0;
  int memory_bus_bits = 0;
};

/// A missing figure gets a typical value, so that every cost is finite.
DeviceFacts facts_from(const ReportedGpu& gpu, Architecture architecture);

}  // namespace sievelet

#pragma once

#include <cstddef>
#include <span>

#include "sievelet/device.hpp"

namespace sievelet {

/// Where a call runs, and the scratch memory that it may use.
struct Context {
  Device device = Device::cpu();
  void* stream = nullptr;  ///< a cudaStream_t; null is the default stream
  /// On `device`, with any contents. Calls that may overlap in time each need their own.
  std::span<std::byte> workspace = {};
};

/// Waits for everything queued on the context's stream.
void synchronize(const Context& context);

}  // namespace sievelet

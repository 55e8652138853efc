// The part of a GPU that a stream can use. A green context has fewer SMs than its device, and it or
// a MIG slice may hold only small clusters.
#pragma once

#include <optional>

#include "device/facts.hpp"

namespace sievelet {

/// The stream that a plan is for. Workspace queries have none, and plan for the whole device.
using PlannedStream = std::optional<void*>;

/// The device's facts, with the SMs and the largest cluster that kernels on `stream` can have.
const DeviceFacts& facts_of(Device device, PlannedStream stream);

}  // namespace sievelet

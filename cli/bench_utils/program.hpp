// What the `main` of `sievelet` and of `benchmark_spmm` share.
#pragma once

#include <functional>
#include <string>

#include "sievelet/device.hpp"

namespace sievelet::bench_utils {

/// A device by name; "auto" is the first GPU, or else the CPU.
Device choose_device(const std::string& name);

/// The status that `run` returns; or 1, with a line on standard error, if it or its output fails.
int exit_status_of(const char* program, const std::function<int()>& run);

}  // namespace sievelet::bench_utils

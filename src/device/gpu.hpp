// The CUDA runtime as the host layers see it. A build without CUDA has no GPUs, and the rest of
// these functions throw.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "device/facts.hpp"
#include "sievelet/context.hpp"

namespace sievelet::gpu {

/// Every GPU that the driver shows, with `Architecture::cpu` for one that is too old.
const std::vector<DeviceFacts>& all();

/// Why `all` is empty.
std::string absence();

/// Makes a device current for a scope, and restores the caller's.
class Scope {
 public:
  explicit Scope(Device device);
  ~Scope();  // NOLINT(performance-trivially-destructible): it is trivial only without CUDA
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  [[maybe_unused]] int previous_ = -1;
};

/// Behind `facts_of(device, stream)`, for a device that exists.
const DeviceFacts& facts_on(Device device, void* stream);

void* allocate(Device device, std::size_t bytes);
/// Waits for the kernels that may still use the memory, and leaves a graph capture running.
void release(void* memory) noexcept;

/// Between the host and `device`, either way. Waits for all of the device's work before and after.
void copy(Device device, void* to, const void* from, std::size_t bytes);

/// This thread's word of host memory that kernels can write to: the quickest way to learn a count.
std::int64_t* mapped_word();

/// Waits until work on the context's stream has made a negative `mapped_word` a count. That is
/// sooner than the stream itself finishes.
std::int64_t wait_for_count(const Context& context);

void synchronize(const Context& context);

/// As `synchronize`, for destructors: it ignores errors, and a stream that is being captured.
void drain(const Context& context) noexcept;

/// Unique to the graph capture that the context's stream is in, or 0 outside of one.
std::uint64_t capture_id(const Context& context);

/// Captures what `enqueue` puts on the stream it is given, and times replays of that graph, in µs.
std::vector<double> time_replays(Device device, int replays,
                                 const std::function<void(void* stream)>& enqueue);

}  // namespace sievelet::gpu

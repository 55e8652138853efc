// The runtime of a build without CUDA.
#include "core/errors.hpp"
#include "device/gpu.hpp"

namespace sievelet::gpu {

const std::vector<DeviceFacts>& all() {
  static const std::vector<DeviceFacts> none;
  return none;
}

std::string absence() {
  return "sievelet was built without CUDA (the build found no nvcc, or was for the CPU alone)";
}

Scope::Scope(Device) { fail(absence()); }
Scope::~Scope() = default;

const DeviceFacts& facts_on(Device, void*) { fail(absence()); }
void* allocate(Device, std::size_t) { fail(absence()); }
void release(void*) noexcept {}
void copy(Device, void*, const void*, std::size_t) { fail(absence()); }
std::int64_t* mapped_word() { fail(absence()); }
std::int64_t wait_for_count(const Context&) { fail(absence()); }
void synchronize(const Context&) { fail(absence()); }
void drain(const Context&) noexcept {}
std::uint64_t capture_id(const Context&) { fail(absence()); }

std::vector<double> time_replays(Device, int, const std::function<void(void*)>&) {
  fail(absence());
}

}  // namespace sievelet::gpu

#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace sievelet {

/// The CPU, or one GPU by its CUDA index.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }

  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::cuda; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// Parses "cpu", "cuda" or "cuda:1".
Device device_named(std::string_view name);

std::ostream& operator<<(std::ostream& stream, Device device);

/// The CPU, then every GPU that this build can run on.
std::vector<Device> devices();

/// The device's model and the kernels that it runs, on one line.
std::string describe(Device device);

/// Caps the threads of the CPU back end, for this library alone. Results do not depend on it.
void set_num_threads(int threads);

/// The library's version, such as "0.2.0".
std::string_view version();

}  // namespace sievelet

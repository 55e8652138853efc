// The table of product kernels.
#pragma once

#include <span>
#include <string_view>

#include "device/facts.hpp"
#include "plan/launchers.hpp"

namespace sievelet {

namespace planning {
struct Request;
}  // namespace planning

struct Kernel {
  /// The devices that a kernel is for.
  enum class Devices : uint8_t { host, sm80, sm90, gpus };

  std::string_view name;
  Devices devices;
  bool (*takes)(const Layout&);
  /// Offers each of its tilings for a product, with a predicted time.
  void (*candidates)(const planning::Request&);
  ProductLauncher* launch;  ///< null for a GPU's kernel in a build without CUDA
  /// Whether it takes off a dense weight's zero points itself. For the others a pass sums each
  /// token, and the epilogue does it.
  bool centres_weights = false;

  [[nodiscard]] bool runs_on(const DeviceFacts& device) const;
};

std::span<const Kernel> kernels();

}  // namespace sievelet

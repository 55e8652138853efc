#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "core/workspace.hpp"
#include "sievelet/array.hpp"

namespace sievelet::weights {

/// A weight's buffer as it grows on the host.
struct Image {
  std::span<uint8_t> bytes;
  Array room;  ///< which starts with them

  /// Adds an array of zeros, and returns where it starts.
  size_t extend(size_t size);

  template <class T>
  size_t append(const std::vector<T>& array) {
    const size_t offset = extend(array.size() * sizeof(T));
    if (!array.empty()) std::memcpy(&bytes[offset], array.data(), array.size() * sizeof(T));
    return offset;
  }
};

/// Between the host and `device`, either way.
void copy_bytes(Device device, void* to, const void* from, size_t bytes);

}  // namespace sievelet::weights

#pragma once

#include <cstddef>
#include <span>

#include "core/errors.hpp"
#include "core/numbers.hpp"

namespace sievelet {

/// Places arrays one after another in a buffer that need not exist yet.
class Regions {
 public:
  static constexpr size_t alignment = 256;

  /// The offset of room for `count` elements of `element_bytes` each.
  size_t reserve(int64_t count, size_t element_bytes) {
    const size_t offset = end_;
    end_ += round_up(static_cast<size_t>(count) * element_bytes, alignment);
    return offset;
  }

  [[nodiscard]] size_t bytes() const { return end_; }

  /// As `bytes`, with room to align a workspace that starts anywhere.
  [[nodiscard]] size_t workspace_bytes() const { return end_ == 0 ? 0 : end_ + alignment; }

  /// What the offsets are relative to, in the caller's workspace.
  [[nodiscard]] std::byte* base_in(std::span<std::byte> workspace) const {
    if (workspace.size() < workspace_bytes()) {
      fail("workspace has ", workspace.size(), " bytes; this call needs ", workspace_bytes());
    }
    return workspace.data() + (0 - reinterpret_cast<std::uintptr_t>(workspace.data())) % alignment;
  }

 private:
  size_t end_ = 0;
};

/// The array of `T` that lies `offset` bytes into a buffer.
template <class T, class Byte>
SIEVELET_INLINE T* array_at(Byte* base, size_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

}  // namespace sievelet

#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "sievelet/view.hpp"

namespace sievelet {

/// A row-major array that owns its memory, for programs without an allocator of their own.
/// Copies share the memory.
class Array : public View {
 public:
  Array() = default;
  /// The contents are left undefined.
  Array(DType dtype, const Shape& shape, Device device = Device::cpu());

  /// A copy of `source`, which may be on any device. Synchronous.
  static Array copy_of(const View& source, Device device = Device::cpu());

  [[nodiscard]] std::span<std::byte> bytes() const;

  /// The elements of an array on the CPU.
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    return {static_cast<T*>(data), bytes().size() / sizeof(T)};
  }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace sievelet

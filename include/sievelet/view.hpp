#pragma once

#include <cstdint>

#include "sievelet/device.hpp"
#include "sievelet/dtype.hpp"
#include "sievelet/shape.hpp"

namespace sievelet {

/// A strided array in memory that the caller owns. Only a call's outputs are written to.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;
  Shape strides;  ///< in elements; zero and negative ones are fine
  Device device;

  View() = default;
  /// A row-major array without gaps.
  View(const void* data, DType dtype, const Shape& shape, Device device = Device::cpu());
  View(const void* data, DType dtype, const Shape& shape, const Shape& strides, Device device);

  /// Positions `begin` up to `end` along one axis.
  [[nodiscard]] View slice(int axis, std::int64_t begin, std::int64_t end) const;
  /// One position along an axis, which goes away.
  [[nodiscard]] View select(int axis, std::int64_t index) const;
  /// The last two axes exchanged.
  [[nodiscard]] View transposed() const;
};

}  // namespace sievelet

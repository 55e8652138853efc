// How element types, devices and shapes are spelled.
#include <algorithm>
#include <array>
#include <charconv>
#include <ostream>

#include "core/errors.hpp"
#include "sievelet/view.hpp"

namespace sievelet {
namespace {

constexpr std::array<std::string_view, 9> dtype_names = {
    "bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"};

}  // namespace

std::string_view name_of(DType dtype) { return dtype_names.at(static_cast<std::size_t>(dtype)); }

DType dtype_named(std::string_view name) {
  const auto* found = std::find(dtype_names.begin(), dtype_names.end(), name);
  if (found == dtype_names.end()) {
    fail_type("dtype is \"", name, "\"; expected bool, int8, uint8, int32, int64, float16, ",
              "bfloat16, float32 or float64");
  }
  return static_cast<DType>(found - dtype_names.begin());
}

Device device_named(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  constexpr std::string_view prefix = "cuda:";
  if (name.starts_with(prefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + prefix.size(), end, index).ptr == end && index >= 0) {
      return Device::cuda(index);
    }
  }
  fail("device is \"", name, R"("; expected "cpu", "cuda" or "cuda:N")");
}

std::string_view version() { return SIEVELET_VERSION; }

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) stream << (axis > 0 ? ", " : "") << shape[axis];
  return stream << ']';
}

}  // namespace sievelet

#include "weights/image.hpp"

#include <algorithm>

#include "core/numbers.hpp"
#include "device/gpu.hpp"

namespace sievelet::weights {

size_t Image::extend(size_t size) {
  const size_t offset = round_up(bytes.size(), Regions::alignment);
  const size_t end = offset + size;
  if (end >= room.bytes().size()) {
    // With room to spare, the small arrays that follow a large one do not move it.
    const Array larger(DType::uint8, {static_cast<int64_t>(end + end / 64 + 1024)});
    std::ranges::copy(bytes, larger.as<uint8_t>().begin());
    room = larger;
  }
  std::ranges::fill(room.as<uint8_t>().first(end).subspan(bytes.size()), 0);
  bytes = room.as<uint8_t>().first(end);
  return offset;
}

void copy_bytes(Device device, void* to, const void* from, size_t bytes) {
  if (device.is_cuda()) return gpu::copy(device, to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace sievelet::weights

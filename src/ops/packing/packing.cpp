#include "ops/packing/packing.hpp"

#include <algorithm>
#include <numeric>

#include "core/errors.hpp"
#include "device/gpu.hpp"
#include "ops/weight.hpp"

namespace sievelet::packing {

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

Weight upload(Weight::Packed packed, Image image, const Allocate& allocate) {
  image.extend(Regions::alignment);  // kernels read a little too far, and an empty weight needs one
  const size_t bytes = packed.layout.bytes = image.bytes.size();
  // On the host, the image itself can be the buffer.
  packed.owned = allocate                  ? Array()
                 : packed.device.is_cuda() ? Array(DType::uint8, {int64_t(bytes)}, packed.device)
                                           : image.room;
  void* buffer = allocate ? allocate(bytes) : packed.owned.data;
  check_buffer(buffer);
  if (buffer != image.bytes.data()) copy_bytes(packed.device, buffer, image.bytes.data(), bytes);
  packed.data = static_cast<const uint8_t*>(buffer);
  return Weight(std::make_shared<const Weight::Packed>(std::move(packed)));
}

std::vector<int32_t> longest_first(const std::vector<int64_t>& lengths) {
  std::vector<int32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return lengths[a] > lengths[b]; });
  return order;
}

std::vector<int32_t> places_of(const Layout& layout, const uint8_t* bytes, int height) {
  const auto* first_rows = array_at<const int32_t>(bytes, layout.order);
  std::vector<int32_t> places(ceil_div(int64_t{layout.features}, height));
  for (int32_t place = 0; place < std::ssize(places); ++place) {
    places[first_rows[place] / height] = place;
  }
  return places;
}

void count_steps(Layout& layout, int64_t steps) {
  layout.steps += steps;
  layout.longest = std::max(layout.longest, steps);
  if (layout.format != Format::strips && layout.steps > INT32_MAX) {
    fail("weight packs to more than 2^31 steps, which is the limit");
  }
}

}  // namespace sievelet::packing

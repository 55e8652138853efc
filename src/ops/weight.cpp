#include "ops/weight.hpp"

#include "core/errors.hpp"
#include "core/workspace.hpp"

namespace sievelet {

void check_buffer(const void* buffer) {
  if (buffer == nullptr || reinterpret_cast<std::uintptr_t>(buffer) % Regions::alignment != 0) {
    fail("a weight's buffer is at ", buffer, "; expected a multiple of ", Regions::alignment);
  }
}

Weight upload(Weight::Packed packed, weights::Image image, const Allocate& allocate) {
  image.extend(Regions::alignment);  // kernels read a little too far, and an empty weight needs one
  const size_t bytes = packed.layout.bytes = image.bytes.size();
  // On the host, the image itself can be the buffer.
  packed.owned = allocate                  ? Array()
                 : packed.device.is_cuda() ? Array(DType::uint8, {int64_t(bytes)}, packed.device)
                                           : image.room;
  void* buffer = allocate ? allocate(bytes) : packed.owned.data;
  check_buffer(buffer);
  if (buffer != image.bytes.data()) {
    weights::copy_bytes(packed.device, buffer, image.bytes.data(), bytes);
  }
  packed.data = static_cast<const uint8_t*>(buffer);
  return Weight(std::make_shared<const Weight::Packed>(std::move(packed)));
}

Shape Weight::shape() const {
  const Filter& filter = packed_->filter;
  if (!filter.is_given()) return {packed_->rows, packed_->layout.depth};
  return {packed_->rows, filter.channels, filter.height, filter.width};
}

DType Weight::dtype() const { return packed_->dtype; }
Device Weight::device() const { return packed_->device; }
Pattern Weight::pattern() const { return packed_->pattern; }
int Weight::vector() const { return packed_->vector; }
double Weight::density() const { return packed_->density; }
int Weight::rotation() const { return packed_->rotation; }
bool Weight::has_gate() const { return packed_->has_gate; }

std::span<const std::byte> Weight::buffer() const {
  return std::as_bytes(std::span(packed_->data, packed_->layout.bytes));
}

Weight Weight::relocated(const void* copy) const {
  check_buffer(copy);
  Packed moved = *packed_;
  moved.data = static_cast<const uint8_t*>(copy);
  moved.owned = {};
  return Weight(std::make_shared<const Packed>(moved));
}

}  // namespace sievelet

#include "ops/weight.hpp"

#include "core/errors.hpp"
#include "core/workspace.hpp"

namespace sievelet {

void check_buffer(const void* buffer) {
  if (buffer == nullptr || reinterpret_cast<std::uintptr_t>(buffer) % Regions::alignment != 0) {
    fail("a weight's buffer is at ", buffer, "; expected a multiple of ", Regions::alignment);
  }
}

Shape Weight::shape() const { return {packed_->rows, packed_->layout.depth}; }
DType Weight::dtype() const { return packed_->dtype; }
Device Weight::device() const { return packed_->device; }
int Weight::vector() const { return packed_->vector; }
double Weight::density() const { return packed_->density; }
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

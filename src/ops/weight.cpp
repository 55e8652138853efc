#include "ops/weight.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "ops/packing/packing.hpp"

namespace sievelet {
namespace {

std::vector<float> unpack(const Layout& layout, const uint8_t* bytes) {
  std::vector<float> dense(static_cast<size_t>(layout.features) * layout.depth);
  switch (layout.format) {
    case Format::strips: packing::unpack_strips(layout, bytes, dense.data()); break;
    case Format::bands: packing::unpack_bands(layout, bytes, dense.data()); break;
    case Format::gather: packing::unpack_gather(layout, bytes, dense.data()); break;
    default: packing::unpack_dense(layout, bytes, dense.data());
  }
  return dense;
}

}  // namespace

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

Weight::Values Weight::to_dense(bool gate) const {
  if (gate && !has_gate()) fail("gate is asked for, but the weight was packed without one");
  const Layout& layout = packed_->layout;
  const Array host =
      Array::copy_of({packed_->data, DType::uint8, {static_cast<int64_t>(layout.bytes)}, device()});
  const uint8_t* bytes = host.as<uint8_t>().data();
  const std::vector<float> dense = unpack(layout, bytes);

  const int64_t rows = packed_->rows;
  const int64_t first = gate ? packed_->gate_row() : 0;
  Values result{.values = Array(dtype(), shape()), .scale = {}, .zero_point = {}};
  if (is_byte(dtype())) {
    result.scale = Array(DType::float32, {rows});
    result.zero_point = Array(dtype(), {rows});
    std::copy_n(array_at<const float>(bytes, layout.scales) + first, rows,
                result.scale.as<float>().data());
  }
  for (int64_t row = 0; row < rows; ++row) {
    float zero_point = -0.0F;
    if (is_byte(dtype())) {
      const int32_t stored = array_at<const int32_t>(bytes, layout.zero_points)[first + row];
      zero_point = static_cast<float>(stored + (dtype() == DType::uint8 ? 128 : 0));
      store_as(result.zero_point.data, dtype(), row, zero_point);
    }
    for (int64_t column = 0; column < layout.depth; ++column) {
      store_as(result.values.data, dtype(), row * layout.depth + column,
               dense[(first + row) * layout.depth + column] + zero_point);
    }
  }
  return result;
}

}  // namespace sievelet

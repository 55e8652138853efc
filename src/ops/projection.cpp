#include "ops/projection.hpp"

#include "ops/packing/packing.hpp"
#include "ops/weight.hpp"

namespace sievelet {

Projection sparse_projection(const Weight& weight, bool gate) {
  const Weight::Packed& packed = weight.packed();
  const Layout& layout = packed.layout;
  Projection projection{.first_row = gate ? packed.gate_row() : 0};
  const auto row_terms = [&](size_t offset, DType dtype) {
    const View all(packed.data + offset, dtype, {layout.features}, packed.device);
    return Array::copy_of(all.slice(0, projection.first_row, projection.first_row + packed.rows));
  };
  if (is_byte(packed.dtype)) {
    const Array scales = row_terms(layout.scales, DType::float32);
    const Array zero_points = row_terms(layout.zero_points, DType::int32);
    projection.scales.assign(scales.as<float>().begin(), scales.as<float>().end());
    for (const int32_t stored : zero_points.as<int32_t>()) {
      projection.zero_points.push_back(stored + (packed.dtype == DType::uint8 ? 128 : 0));
    }
  }
  if (layout.format == Format::strips) {  // which may hold a matrix far too large to spell out
    const Array host =
        Array::copy_of({packed.data, DType::uint8, {int64_t(layout.bytes)}, packed.device});
    projection.strips = regrouped(
        packing::read_strips(layout, host.as<uint8_t>().data(), projection.first_row, packed.rows),
        packed.vector);
  } else {
    projection.strips =
        strips_of(as_floats(weight.to_dense(gate).values, projection.zero_points), packed.vector);
  }
  return projection;
}

}  // namespace sievelet

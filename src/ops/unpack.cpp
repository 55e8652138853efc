// From a weight's buffer back to its values, on the host.
#include <algorithm>

#include "core/errors.hpp"
#include "ops/projection.hpp"
#include "ops/weight.hpp"

namespace sievelet {
namespace {

/// A weight or its gate. A dense format's values go to `dense`, and a sparse one's to `strips` of
/// the height that the kernels see.
Projection unpack(const Weight::Packed& packed, bool gate, const HostArray& dense = {}) {
  const Layout& layout = packed.layout;
  const HostArray buffer({packed.data, DType::uint8, {int64_t(layout.bytes)}, packed.device});
  const uint8_t* bytes = buffer.row(0);
  Projection projection{.first_row = gate ? packed.gate_row() : 0, .values = dense};
  weights::format_of(layout).unpack(layout, bytes, packed.rows, projection);
  if (!layout.type.has_scales()) return projection;
  const auto read = [&]<class T>(std::vector<T>& to, size_t array) {
    const T* first = array_at<const T>(bytes, array) + projection.first_row;
    to.assign(first, first + packed.rows);
  };
  read(projection.scales, layout.quantization.scales);
  read(projection.zero_points, layout.quantization.zero_points);
  for (int32_t& zero : projection.zero_points) zero += weights::stored_shift(packed.dtype);
  return projection;
}

/// As `unpack`, to `[N, C, R, S]` values.
Projection unpack_filter(const Weight::Packed& packed, const Array& values) {
  const Array ordered(packed.dtype, {packed.rows, packed.layout.depth});
  Projection projection = unpack(packed, false, HostArray(ordered));
  const std::vector<int32_t> columns =
      FilterOrder::of(packed.filter, facts_of(packed.device).architecture).columns(packed.filter);
  auto to = values.as<uint8_t>().begin();
  for (int64_t row = 0; row < packed.rows; ++row) {
    for (const int32_t column : columns) *to++ = projection.values.row(row)[column];
  }
  projection.values = {};
  return projection;
}

}  // namespace

Projection sparse_projection(const Weight& weight, bool gate) {
  Projection projection = unpack(weight.packed(), gate);
  Matrix& strips = projection.strips.value();
  strips = regrouped(std::move(strips), weight.vector());
  // Packing widened these strips, which gave each the columns of its neighbours too.
  if (weight.vector() < weight.packed().layout.type.vector) drop_zero_vectors(strips);
  return projection;
}

Weight::Values Weight::to_dense(bool gate) const {
  if (gate && !has_gate()) fail("gate is asked for, but the weight was packed without one");
  Values result{.values = Array(dtype(), shape()), .scale = {}, .zero_point = {}};
  const Projection unpacked = packed_->filter.is_given()
                                  ? unpack_filter(*packed_, result.values)
                                  : unpack(*packed_, gate, HostArray(result.values));
  if (unpacked.strips) spell_out(*unpacked.strips, unpacked.zero_points, result.values);
  if (!packed_->layout.type.has_scales()) return result;
  result.scale = Array(DType::float32, {packed_->rows});
  result.zero_point = Array(dtype(), {packed_->rows});
  std::ranges::copy(unpacked.scales, result.scale.as<float>().begin());
  std::ranges::copy(unpacked.zero_points, result.zero_point.as<uint8_t>().begin());
  return result;
}

}  // namespace sievelet

// From a weight's buffer back to its values, on the host.
#include <algorithm>

#include "core/errors.hpp"
#include "ops/packing/packing.hpp"
#include "ops/projection.hpp"
#include "ops/weight.hpp"

namespace sievelet {
namespace {

/// Reads a weight, or its gate.
class Unpacker {
 public:
  Unpacker(const Weight& weight, bool gate)
      : packed_(weight.packed()),
        layout_(packed_.layout),
        buffer_({packed_.data, DType::uint8, {int64_t(layout_.bytes)}, packed_.device}),
        bytes_(buffer_.row(0)),
        first_row_(gate ? packed_.gate_row() : 0) {}

  /// With the scales and zero points, but no values yet.
  [[nodiscard]] Projection row_terms() const {
    Projection projection{.first_row = first_row_};
    if (!is_byte(packed_.dtype)) return projection;
    const auto* scales = array_at<const float>(bytes_, layout_.scales) + first_row_;
    const auto* zero_points = array_at<const int32_t>(bytes_, layout_.zero_points) + first_row_;
    projection.scales.assign(scales, scales + packed_.rows);
    projection.zero_points.assign(zero_points, zero_points + packed_.rows);
    for (int32_t& zero_point : projection.zero_points) zero_point += stored_shift(packed_.dtype);
    return projection;
  }

  /// Of the height that the kernels see.
  [[nodiscard]] Matrix strips() const {
    const auto read = layout_.format == Format::bands    ? packing::read_bands
                      : layout_.format == Format::gather ? packing::read_gather
                                                         : packing::read_strips;
    return read(layout_, bytes_, first_row_, packed_.rows);
  }

  void read_dense(const Array& to) const {
    for (int64_t row = 0; row < packed_.rows; ++row) {
      packing::read_dense_row(layout_, bytes_ + layout_.values, first_row_ + row,
                              stored_shift(packed_.dtype),
                              to.as<uint8_t>().data() + row * layout_.depth);
    }
  }

 private:
  const Weight::Packed& packed_;
  const Layout& layout_;
  const HostArray buffer_;
  const uint8_t* const bytes_;
  const int64_t first_row_;
};

}  // namespace

Projection sparse_projection(const Weight& weight, bool gate) {
  const Unpacker unpacker(weight, gate);
  Projection projection = unpacker.row_terms();
  projection.strips = regrouped(unpacker.strips(), weight.vector());
  // Packing widened these strips, which gave each the columns of its neighbours too.
  if (weight.vector() < weight.packed().layout.strip) drop_zero_vectors(*projection.strips);
  return projection;
}

Weight::Values Weight::to_dense(bool gate) const {
  if (gate && !has_gate()) fail("gate is asked for, but the weight was packed without one");
  const Unpacker unpacker(*this, gate);
  const Projection terms = unpacker.row_terms();
  Values result{.values = Array(dtype(), shape()), .scale = {}, .zero_point = {}};
  if (is_dense(packed_->layout.format)) {
    unpacker.read_dense(result.values);
  } else {
    spell_out(unpacker.strips(), terms.zero_points, result.values);
  }
  if (!is_byte(dtype())) return result;
  result.scale = Array(DType::float32, {packed_->rows});
  result.zero_point = Array(dtype(), {packed_->rows});
  std::ranges::copy(terms.scales, result.scale.as<float>().begin());
  std::ranges::copy(terms.zero_points, result.zero_point.as<uint8_t>().begin());
  return result;
}

}  // namespace sievelet

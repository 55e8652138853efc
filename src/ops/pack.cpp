// From a weight as the user has it to a buffer on a device.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "matrix/pattern.hpp"
#include "matrix/two_four.hpp"
#include "ops/projection.hpp"
#include "ops/rowwise.hpp"
#include "ops/weight.hpp"

namespace sievelet {
namespace {

template <class T>
std::vector<T> per_row(const char* name, const Parameter& parameter, const Shape& shape) {
  const int rank = shape.rank();
  const int64_t rows = shape[0];
  std::vector<T> values(rows, static_cast<T>(parameter.number));
  if (!parameter.array) return values;
  const Array host = Array::copy_of(*parameter.array);
  const int64_t along_rows = host.shape.rank() == rank ? host.shape[0] : 1;
  if (host.shape.elements() > along_rows) {
    fail(name, " has a scale or zero_point of shape ", host.shape,
         ", which varies along K; expected one for the whole, or one for each row (axis=0)");
  }
  for (int64_t row = 0; row < rows; ++row) {
    values[row] = load_as<T>(host.data, host.dtype, host.shape.elements() == 1 ? 0 : row);
  }
  return values;
}

void check_sides(const char* name, const Shape& shape) {
  if (shape.rank() != 2 || std::max(shape[0], shape[1]) > max_extent / 2) {
    fail(name, " has shape ", shape, "; expected [N, K], each at most ", max_extent / 2);
  }
}

/// `matrix` holds a filter's values as `[N, C R S]`.
Projection fetch(const char* name, const Operand& operand, const std::optional<View>& matrix = {}) {
  const View& values = array_of(name, operand);
  check_operand(
      name, operand,
      {DType::float32, DType::float16, DType::bfloat16, DType::float64, DType::int8, DType::uint8},
      values.device);
  check_sides(name, matrix.value_or(values).shape);
  check_rotated(name, operand);
  Projection projection{.values = HostArray(matrix.value_or(values)), .rotation = operand.rotation};
  if (!is_byte(values.dtype)) return projection;
  projection.scales = per_row<float>(name, operand.scale, values.shape);
  projection.zero_points = per_row<int32_t>(name, operand.zero_point, values.shape);
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    if (!std::isfinite(projection.scales[row])) {
      fail("row ", row, " of ", name, " has scale ", projection.scales[row],
           "; expected a finite one, from finite weights");
    }
    check_grid(name, 1, projection.zero_points[row], values.dtype, values.device);
  }
  return projection;
}

/// That no finite number becomes infinite in `dtype`.
template <class Real>
void check_range(const char* name, std::span<const Real> numbers, DType dtype) {
  for (const Real number : numbers) {
    if (overflows(number, dtype)) {
      fail(name, " holds ", number, ", which overflows ", dtype, "; expected ",
           dtype == DType::float16 ? "at most 65504, or another dtype" : "at most 3.38e38");
    }
  }
}

void check_range(const char* name, const Projection& projection, DType dtype) {
  if (projection.strips) return check_range<float>(name, projection.strips->values, dtype);
  const HostArray& values = projection.values;
  if (values.dtype == dtype || values.shape.elements() == 0) return;
  std::vector<double> numbers(values.shape[1]);
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    read_numbers<double>(values.row(row), values.dtype, numbers);
    check_range<double>(name, numbers, dtype);
  }
}

/// Of quantized values less their zero points.
struct Totals {
  int64_t sum = 0;
  int64_t magnitudes = 0;
  int64_t nonzeros = 0;
};

/// One pass over a row. Unsigned bytes, in pieces whose sums fit narrow types, are what compilers
/// vectorise.
Totals totals_of_bytes(const Projection& projection, int64_t row) {
  constexpr size_t most = 240;
  const uint8_t flip = weights::stored_shift(projection.values.dtype) ^ 128;
  const uint8_t centre = projection.zero_points[row] + flip;
  const std::span<const uint8_t> bytes(projection.values.row(row), projection.values.shape[1]);
  Totals totals{.sum = -std::ssize(bytes) * centre};
  for (size_t first = 0; first < bytes.size(); first += most) {
    uint16_t levels = 0;
    int magnitudes = 0;
    uint8_t nonzeros = 0;
    for (const uint8_t byte : bytes.subspan(first, std::min(most, bytes.size() - first))) {
      const uint8_t level = byte ^ flip;
      levels += level;
      magnitudes += std::abs(level - centre);
      nonzeros += level == centre ? 0 : 1;
    }
    totals.sum += levels;
    totals.magnitudes += magnitudes;
    totals.nonzeros += nonzeros;
  }
  return totals;
}

Totals totals_of_strips(const Matrix& matrix, int64_t row) {
  const int64_t strip = row / matrix.vector;
  Totals totals;
  for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
    const auto value = static_cast<int>(matrix.values[kept * matrix.vector + row % matrix.vector]);
    totals.sum += value;
    totals.magnitudes += std::abs(value);
    totals.nonzeros += value == 0 ? 0 : 1;
  }
  return totals;
}

class Packer {
 public:
  Packer(const Shape& shape, DType dtype, Device source, const PackOptions& options)
      : options_(options) {
    packed_.device = options.device.value_or(source);
    architecture_ = facts_of(packed_.device).architecture;
    packed_.dtype = options.dtype.value_or(dtype);
    if (packed_.dtype == DType::float64) {
      fail_type(
          "weight is float64; expected float32, float16 or bfloat16, or one of those as dtype");
    }
    check_dtype("dtype", packed_.dtype, is_byte(dtype) ? DTypes{dtype} : float_types);
    if (options.vector != auto_vector && options.vector != dense_vector)
      check_vector(options.vector);
    check_pattern();
    packed_.rows = static_cast<int32_t>(shape[0]);
    layout().type = OperandType::of(packed_.dtype);
    layout().features = packed_.rows;
    layout().depth = static_cast<int32_t>(shape[1]);
    if (!options.gate) return;
    add_gate(fetch("gate", *options.gate));
    check_shape("gate", gate_->values.shape, shape);
    check_dtype("gate", gate_->values.dtype, {dtype});
  }

  void add_gate(Projection gate) {
    gate_ = std::move(gate);
    gate_->first_row = packed_.gate_row();
    packed_.has_gate = true;
    layout().features += packed_.gate_row();
  }

  Weight pack(Projection weight) {
    weight_ = std::move(weight);
    if (is_quantized()) {
      write_quantization();
    } else {
      for (const Projection* projection : projections()) {
        check_range(name_of(*projection), *projection, packed_.dtype);
      }
    }
    packed_.vector = is_two_four() ? dense_vector : options_.vector;
    take_rotation();
    if (packed_.vector == auto_vector) {
      packed_.vector = detect_vector(weight_);
      if (gate_) packed_.vector = std::min(packed_.vector, detect_vector(*gate_));
    }
    if (packed_.vector != dense_vector) packed_.pattern = Pattern::column_vectors;
    is_two_four() ? write_two_four() : write_vectors();
    return upload(packed_, std::move(image_), options_.allocate);
  }

  /// The terms of a row are those of the filter's own entries. Its values then go in the device's
  /// order, with stored zeros between them. That is so for 2:4 too, which the kernels that read
  /// windows do not exploit.
  Weight pack(Projection weight, const Filter& filter) {
    weight_ = std::move(weight);
    write_quantization();
    const FilterOrder order = FilterOrder::of(filter, architecture_);
    const std::vector<int32_t> columns = order.columns(filter);
    const Array ordered(packed_.dtype, {packed_.rows, order.depth()});
    std::ranges::fill(ordered.as<uint8_t>(), shift());
    for (int64_t row = 0; row < packed_.rows; ++row) {
      const uint8_t* from = weight_.values.row(row);
      const std::span to = ordered.as<uint8_t>().subspan(row * order.depth());
      for (const int32_t column : columns) to[column] = *from++;
    }
    weight_.values = HostArray(ordered);
    layout().depth = static_cast<int32_t>(order.depth());
    packed_.filter = filter;
    write_vectors();
    if (is_two_four()) mark_two_four();
    return upload(packed_, std::move(image_), options_.allocate);
  }

 private:
  Layout& layout() { return packed_.layout; }
  [[nodiscard]] bool is_quantized() const { return packed_.layout.type.has_scales(); }
  [[nodiscard]] int shift() const { return weights::stored_shift(packed_.dtype); }

  [[nodiscard]] std::vector<Projection*> projections() {
    return gate_ ? std::vector{&weight_, &*gate_} : std::vector{&weight_};
  }

  [[nodiscard]] const char* name_of(const Projection& projection) const {
    return &projection == &weight_ ? "weight" : "gate";
  }

  [[nodiscard]] bool is_two_four() const { return options_.pattern == Pattern::two_four; }

  void check_pattern() const {
    if (!options_.pattern) return;
    const bool has_strips = options_.vector > dense_vector;
    if (is_two_four() && has_strips) {
      fail("vector is ", options_.vector, "; expected none with the pattern 2:4");
    }
    if (!is_two_four() && (options_.vector == auto_vector ||
                           has_strips != (options_.pattern == Pattern::column_vectors))) {
      fail("pattern and vector disagree; expected a strip's height for column vectors, and ",
           "dense_vector for a dense weight");
    }
  }

  void take_rotation() {
    packed_.rotation = weight_.rotation;
    if (gate_ && gate_->rotation != weight_.rotation) {
      fail("gate has ", describe_rotation(gate_->rotation), " and weight ",
           describe_rotation(weight_.rotation), "; expected the same");
    }
    if (packed_.rotation == 0) return;
    if (is_two_four()) fail("pattern is 2:4; expected a dense weight, since it has a rotation");
    if (packed_.vector > dense_vector) {
      fail("vector is ", packed_.vector, "; expected a dense weight, since it has a rotation");
    }
    packed_.vector = dense_vector;
  }

  /// Sparsity pays once it removes a good part, and for int8 only in strips that fill a product.
  [[nodiscard]] int detect_vector(const Projection& projection) const {
    constexpr double densest_bytes = 0.76;
    // Strips keep at least the nonzeros, which have been counted.
    const double entries = 1.0 * packed_.rows * packed_.layout.depth;
    if (double(projection.nonzeros) > densest_bytes * entries) return dense_vector;
    const Census census = projection.strips ? Census(*projection.strips)
                                            : Census(projection.values, projection.zero_points);
    const auto [vector, density] = census.pattern();
    if (is_quantized()) return vector >= 8 && density <= densest_bytes ? vector : dense_vector;
    return density <= (vector >= 8 ? 0.9 : 0.6) ? vector : dense_vector;
  }

  /// A dense float weight is strips that keep every column.
  [[nodiscard]] Matrix take_strips(Projection& projection) const {
    std::optional<Matrix>& strips = projection.strips;
    if (packed_.vector == dense_vector) {
      if (!strips) return strips_of(projection.values, 128, {}, true);
      const Array dense = strips->to_dense();
      return strips_of(HostArray(dense), 128, {}, true);
    }
    return strips ? regrouped(*std::move(strips), packed_.vector)
                  : strips_of(projection.values, packed_.vector, projection.zero_points);
  }

  void write_quantization() {
    const size_t padded = round_up(int64_t{layout().features}, feature_padding);
    std::vector<float> scales(padded);
    std::vector<int32_t> sums(padded);
    std::vector<int32_t> zero_points(padded);
    for (Projection* projection : projections()) {
      for (int64_t row = 0; row < packed_.rows; ++row) {
        const int64_t feature = projection->first_row + row;
        scales[feature] = projection->scales[row];
        zero_points[feature] = projection->zero_points[row] - shift();
        const Totals totals = checked_totals(*projection, row);
        sums[feature] = static_cast<int32_t>(totals.sum);
        projection->nonzeros += totals.nonzeros;
        layout().type.has_zero_points |= zero_points[feature] != 0;
      }
    }
    layout().quantization = {image_.append(scales), image_.append(zero_points),
                             image_.append(sums)};
  }

  [[nodiscard]] Totals checked_totals(const Projection& projection, int64_t row) const {
    const Totals totals = projection.strips ? totals_of_strips(*projection.strips, row)
                                            : totals_of_bytes(projection, row);
    // An activation less its zero point is at most 255 either way.
    if (totals.magnitudes > INT32_MAX / 255) {
      fail("the magnitudes in row ", row, " of ", name_of(projection), " add up to ",
           totals.magnitudes, ", so its sum could overflow int32; expected at most ",
           INT32_MAX / 255);
    }
    return totals;
  }

  /// Spells a projection's values out, in the type that is packed.
  void round_values(Projection& projection) {
    const Shape shape{packed_.rows, layout().depth};
    if (!projection.strips && projection.values.dtype == packed_.dtype) return;
    const Array& rounded = held_.emplace_back(packed_.dtype, shape);
    if (projection.strips) {
      spell_out(*std::exchange(projection.strips, std::nullopt), {}, rounded);
    } else {
      std::vector<float> numbers(shape[1]);
      for (int64_t row = 0; row < shape[0]; ++row) {
        read_row(projection.values, {}, row, numbers);
        write_numbers(numbers, rounded.dtype,
                      rounded.bytes().data() + row * shape[1] * size_of(rounded.dtype));
      }
    }
    projection.values = HostArray(rounded);
  }

  void write_two_four() {
    round_values(weight_);
    if (gate_) round_values(*gate_);
    if (weights::choose_two_four(layout(), architecture_)) {
      write_values();
    } else {
      for (const Projection* projection : projections()) {  // only to check the pattern
        compress_two_four(name_of(*projection), projection->values, projection->zero_points);
      }
      write_vectors();
    }
    mark_two_four();
  }

  void mark_two_four() {
    packed_.pattern = Pattern::two_four;
    packed_.density = 0.5;
  }

  void write_vectors() {
    if (packed_.vector != dense_vector || !is_quantized()) return write_sparse();
    weights::choose_format(layout(), architecture_, dense_vector);
    write_values();
  }

  void write_values() {
    std::vector projections = {weight_};
    if (gate_) projections.push_back(*gate_);
    weights::format_of(layout()).pack(projections, layout(), image_);
  }

  void write_sparse() {
    Matrix matrix = take_strips(weight_);
    if (gate_) matrix = stacked(std::move(matrix), gate_->first_row, take_strips(*gate_));
    const double cells = 1.0 * packed_.rows * layout().depth * (gate_ ? 2 : 1);
    const auto kept = static_cast<double>(matrix.nnz());
    packed_.density = cells == 0 ? 1 : std::min(1.0, kept / cells);
    const bool may_widen = matrix.vector == 2 || matrix.vector == 4;
    const double widening =
        may_widen ? static_cast<double>(Census(matrix).entries(8)) / std::max(kept, 1.0) : 1;
    weights::choose_format(layout(), architecture_, packed_.vector, widening);
    Projection whole{.strips = regrouped(std::move(matrix), layout().type.vector)};
    weights::format_of(layout()).pack({&whole, 1}, layout(), image_);
  }

  const PackOptions& options_;
  Architecture architecture_;
  Weight::Packed packed_;
  Projection weight_;
  std::optional<Projection> gate_;
  std::vector<Array> held_;  ///< values that were rounded
  weights::Image image_;
};

Weight pack_filter(const Operand& weight, const PackOptions& options) {
  const View& values = array_of("weight", weight);
  const Filter filter = Filter::of("weight", values.shape);
  check_dtype("weight, which has four axes,", values.dtype, byte_types);
  if (options.gate || options.vector > dense_vector || weight.rotation != 0 ||
      options.pattern == Pattern::column_vectors) {
    fail("weight has shape ", values.shape, " and a gate, rotation or vector; expected none, ",
         "since a convolution's weight is dense or 2:4");
  }
  const Array host = Array::copy_of(values);
  const View matrix(host.data, host.dtype, {values.shape[0], filter.entries()});
  Packer packer(matrix.shape, values.dtype, values.device, options);
  Projection projection = fetch("weight", weight, matrix);
  if (options.pattern == Pattern::two_four) {  // only to check the pattern
    compress_two_four_filter("weight", host, projection.zero_points);
  }
  return packer.pack(std::move(projection), filter);
}

}  // namespace

Weight pack(const Operand& weight, const PackOptions& options) {
  if (array_of("weight", weight).shape.rank() == 4) return pack_filter(weight, options);
  Projection host = fetch("weight", weight);
  Packer packer(host.values.shape, host.values.dtype, weight.values.array->device, options);
  return packer.pack(std::move(host));
}

Weight pack(const Matrix& weight, const PackOptions& options) {
  check_matrix(weight);
  const Shape shape{weight.rows, weight.columns};
  check_sides("weight", shape);
  return Packer(shape, DType::float32, Device::cpu(), options).pack({.strips = weight});
}

Weight pack_sparse(DType dtype, Projection weight, std::optional<Projection> gate,
                   const PackOptions& placement) {
  const Matrix& matrix = weight.strips.value();
  const PackOptions options{
      .vector = matrix.vector, .device = placement.device, .allocate = placement.allocate};
  Packer packer({matrix.rows, matrix.columns}, dtype, Device::cpu(), options);
  if (gate) packer.add_gate(*std::move(gate));
  return packer.pack(std::move(weight));
}

}  // namespace sievelet

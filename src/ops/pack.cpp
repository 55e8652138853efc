// From a weight as the user has it to a buffer on a device.
#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "device/gpu.hpp"
#include "ops/packing/packing.hpp"
#include "ops/projection.hpp"
#include "ops/weight.hpp"

namespace sievelet {
namespace {

template <class T>
std::vector<T> per_row(const char* name, const Parameter& parameter, int64_t rows) {
  std::vector<T> values(rows, static_cast<T>(parameter.number));
  if (!parameter.array) return values;
  const Array host = Array::copy_of(*parameter.array);
  if (host.shape.rank() > 0 && host.shape[-1] > 1) {
    fail(name, " has a scale or zero_point of shape ", host.shape,
         ", which varies along K; expected one for the whole, or one for each row (axis=0)");
  }
  for (int64_t row = 0; row < rows; ++row) {
    values[row] = load_as<T>(host.data, host.dtype, host.shape.elements() == 1 ? 0 : row);
  }
  return values;
}

Projection fetch(const char* name, const Operand& operand) {
  const View& values = array_of(name, operand);
  check_operand(
      name, operand,
      {DType::float32, DType::float16, DType::bfloat16, DType::float64, DType::int8, DType::uint8},
      values.device);
  if (values.shape.rank() != 2 || std::max(values.shape[0], values.shape[1]) > max_extent / 2) {
    fail(name, " has shape ", values.shape, "; expected [N, K], each at most ", max_extent / 2);
  }
  Projection projection{.values = Array::copy_of(values)};
  if (!is_byte(values.dtype)) return projection;
  projection.scales = per_row<float>(name, operand.scale, values.shape[0]);
  projection.zero_points = per_row<int32_t>(name, operand.zero_point, values.shape[0]);
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    if (!std::isfinite(projection.scales[row])) {
      fail("row ", row, " of ", name, " has scale ", projection.scales[row],
           "; expected a finite one, from finite weights");
    }
    check_grid(name, 1, projection.zero_points[row], values.dtype, values.device);
  }
  return projection;
}

constexpr double densest_sparse_integers = 0.76;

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
    packed_.rows = static_cast<int32_t>(shape[0]);
    layout().dtype = is_byte(dtype) ? DType::int8 : packed_.dtype;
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
    if (is_integer()) write_row_terms();
    const bool stays_dense = is_integer() && (options_.vector == dense_vector ||
                                              (options_.vector == auto_vector && has_few_zeros()));
    if (stays_dense) return finish_dense();
    return pack(strips_from(weight_));
  }

  Weight pack(Matrix matrix) {
    std::optional<Matrix> gate;
    if (gate_) gate = strips_from(*gate_);
    int vector = options_.vector;
    if (vector == auto_vector) {
      vector = detect_vector(matrix);
      if (gate) vector = std::min(vector, detect_vector(*gate));
    }
    if (vector == dense_vector && is_integer()) return finish_dense();
    packed_.vector = vector;
    matrix = with_vector(std::move(matrix), vector);
    if (gate) matrix = stacked(std::move(matrix), gate_->first_row, with_vector(*gate, vector));
    return finish_sparse(std::move(matrix));
  }

 private:
  Layout& layout() { return packed_.layout; }
  [[nodiscard]] bool is_integer() const { return is_byte(packed_.dtype); }

  /// uint8 values and their zero points are stored this much lower, as int8.
  [[nodiscard]] int shift() const { return packed_.dtype == DType::uint8 ? 128 : 0; }

  [[nodiscard]] std::vector<const Projection*> projections() const {
    return gate_ ? std::vector{&weight_, &*gate_} : std::vector{&weight_};
  }

  [[nodiscard]] Matrix strips_from(const Projection& projection) const {
    if (projection.strips) return *projection.strips;
    const int vector = options_.vector == dense_vector ? 128 : std::max(options_.vector, 1);
    return strips_of(as_floats(projection.values, projection.zero_points), vector);
  }

  /// Too few for any pattern to pay. Looking for one would take 16 bytes for each entry.
  [[nodiscard]] bool has_few_zeros() const {
    if (weight_.strips) return false;
    const auto bytes = weight_.values.as<uint8_t>();
    const int64_t depth = packed_.layout.depth;
    int64_t kept = std::ssize(bytes);
    for (int64_t row = 0; row < packed_.rows; ++row) {
      kept -=
          std::ranges::count(bytes.subspan(row * depth, depth), uint8_t(weight_.zero_points[row]));
    }
    return static_cast<double>(kept) > densest_sparse_integers * static_cast<double>(bytes.size());
  }

  /// Sparsity pays once it removes a good part, and for int8 only in strips that fill a product.
  [[nodiscard]] int detect_vector(const Matrix& matrix) const {
    const auto [vector, density] = detect_pattern(matrix);
    if (is_integer())
      return vector >= 8 && density <= densest_sparse_integers ? vector : dense_vector;
    return density <= (vector >= 8 ? 0.9 : 0.6) ? vector : dense_vector;
  }

  static Matrix with_vector(Matrix matrix, int vector) {
    if (vector == dense_vector) return strips_of(matrix.to_dense(), 128, true);
    return regrouped(std::move(matrix), vector);
  }

  void write_row_terms() {
    const size_t padded = round_up(layout().features, feature_padding);
    std::vector<float> scales(padded);
    std::vector<int32_t> sums(padded);
    zero_points_.resize(padded);
    for (const Projection* projection : projections()) {
      for (int64_t row = 0; row < packed_.rows; ++row) {
        const int64_t feature = projection->first_row + row;
        scales[feature] = projection->scales[row];
        zero_points_[feature] = projection->zero_points[row] - shift();
        sums[feature] = checked_sum(*projection, row);
        layout().has_zero_points |= zero_points_[feature] != 0;
      }
    }
    layout().scales = image_.append(scales);
    layout().zero_points = image_.append(zero_points_);
    layout().sums = image_.append(sums);
  }

  [[nodiscard]] int32_t checked_sum(const Projection& projection, int64_t row) const {
    const int64_t depth = packed_.layout.depth;
    const int zero_point = projection.zero_points[row] - shift();
    int64_t sum = 0;
    int64_t magnitudes = 0;
    const auto count = [&](int value) {
      sum += value;
      magnitudes += std::abs(value);
    };
    if (const std::optional<Matrix>& matrix = projection.strips) {
      const int64_t strip = row / matrix->vector;
      for (int64_t kept = matrix->offsets[strip]; kept < matrix->offsets[strip + 1]; ++kept) {
        count(static_cast<int>(matrix->values[kept * matrix->vector + row % matrix->vector]));
      }
    } else {
      for (const uint8_t byte : projection.values.as<uint8_t>().subspan(row * depth, depth)) {
        count(static_cast<int8_t>(byte ^ shift()) - zero_point);
      }
    }
    // An activation less its zero point is at most 255 either way.
    if (magnitudes > INT32_MAX / 255) {
      fail("the magnitudes in row ", row, " of weight add up to ", magnitudes,
           ", so its sum could overflow int32; expected at most ", INT32_MAX / 255);
    }
    return static_cast<int32_t>(sum);
  }

  Weight finish_dense() {
    layout().format = choose_format(architecture_, DType::int8, dense_vector, 1).format;
    layout().values = image_.extend(packing::dense_bytes(layout()));
    uint8_t* to = image_.bytes.data() + layout().values;
    const int64_t depth = layout().depth;
    for (const Projection* projection : projections()) {
      const uint8_t* from = projection->values.as<uint8_t>().data();
      for (int64_t row = 0; row < packed_.rows; ++row) {
        // Both formats keep 4 bytes of a row together.
        for (int64_t column = 0; column < depth; column += 4) {
          uint8_t* quad = to + packing::dense_offset(layout(), projection->first_row + row, column);
          for (int64_t i = 0; i < std::min<int64_t>(4, depth - column); ++i) {
            quad[i] = static_cast<uint8_t>(*from++ ^ shift());
          }
        }
      }
    }
    if (layout().format == Format::panels) packing::add_pair_products(layout(), to);
    return upload();
  }

  Weight finish_sparse(Matrix matrix) {
    const double cells = 1.0 * packed_.rows * layout().depth * (gate_ ? 2 : 1);
    const auto kept = static_cast<double>(matrix.nnz());
    packed_.density = cells == 0 ? 1 : std::min(1.0, kept / cells);
    if (!is_integer()) check_range(matrix);
    const bool may_widen = matrix.vector == 2 || matrix.vector == 4;
    const double widening =
        may_widen ? static_cast<double>(regrouped(matrix, 8).nnz()) / std::max(kept, 1.0) : 1;
    const auto [format, strip] =
        choose_format(architecture_, layout().dtype, packed_.vector, widening);
    layout().format = format;
    layout().strip = strip;
    layout().band_group = architecture_ == Architecture::sm90 ? bands::per_block : 1;
    matrix = regrouped(std::move(matrix), strip);
    if (format == Format::strips) packing::pack_strips(matrix, zero_points_, layout(), image_);
    if (format == Format::bands) packing::pack_bands(matrix, layout(), image_);
    if (format == Format::gather) packing::pack_gather(matrix, layout(), image_);
    return upload();
  }

  void check_range(const Matrix& matrix) const {
    if (packed_.dtype != DType::float16) return;
    for (const float value : matrix.values) {
      if (std::abs(value) >= 65520 && std::isfinite(value)) {
        fail("weight holds ", value, ", which overflows float16; expected at most 65504, or ",
             "another dtype");
      }
    }
  }

  Weight upload() {
    image_.extend(Regions::alignment);  // so that even an empty weight has a buffer
    layout().bytes = image_.bytes.size();
    if (!options_.allocate) {
      packed_.owned = Array(DType::uint8, {std::ssize(image_.bytes)}, packed_.device);
    }
    void* buffer = options_.allocate ? options_.allocate(layout().bytes) : packed_.owned.data;
    check_buffer(buffer);
    if (packed_.device.is_cuda()) {
      gpu::copy(packed_.device, buffer, image_.bytes.data(), layout().bytes);
    } else {
      std::memcpy(buffer, image_.bytes.data(), layout().bytes);
    }
    packed_.data = static_cast<const uint8_t*>(buffer);
    return Weight(std::make_shared<const Weight::Packed>(packed_));
  }

  const PackOptions& options_;
  Architecture architecture_;
  Weight::Packed packed_;
  Projection weight_;
  std::optional<Projection> gate_;
  std::vector<int32_t> zero_points_;
  packing::Image image_;
};

}  // namespace

Weight pack(const Operand& weight, const PackOptions& options) {
  Projection host = fetch("weight", weight);
  Packer packer(host.values.shape, host.values.dtype, weight.values.array->device, options);
  return packer.pack(std::move(host));
}

Weight pack(const Matrix& weight, const PackOptions& options) {
  check_matrix(weight);
  return Packer({weight.rows, weight.columns}, DType::float32, Device::cpu(), options).pack(weight);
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

#include "store/weight_parts.hpp"

#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "core/views.hpp"
#include "matrix/strips.hpp"
#include "matrix/two_four.hpp"
#include "ops/projection.hpp"
#include "ops/rowwise.hpp"
#include "weights/filter.hpp"

namespace sievelet::store {
namespace {

using formats::Tensor;
using Arrays = std::map<std::string, Array>;

/// The entries of the part "header". Format 1 ends with the gate flag.
enum Field : uint8_t {
  version_field,
  rows_field,
  depth_field,
  vector_field,
  gate_field,
  rotation_field,
  fields
};

constexpr int64_t fields_in(int64_t version) { return version == 1 ? gate_field + 1 : fields; }

/// What the names of the weight's parts start with, then those of its gate.
std::vector<std::string> prefixes(bool has_gate) {
  return has_gate ? std::vector<std::string>{"", "gate_"} : std::vector<std::string>{""};
}

template <class Range>
Array as_array(DType dtype, const Range& numbers) {
  Array array(dtype, {std::ssize(numbers)});
  int64_t index = 0;
  for (const auto number : numbers) store_as(array.data, dtype, index++, number);
  return array;
}

template <class T>
std::vector<T> as_vector(const Array& array) {
  std::vector<T> numbers(array.shape.elements());
  for (int64_t index = 0; index < std::ssize(numbers); ++index) {
    numbers[index] = load_as<T>(array.data, array.dtype, index);
  }
  return numbers;
}

/// Calls `visit(index, zero point)` for each of a sparse matrix's values that lies in a real row.
template <class Visit>
void for_each_value(const Matrix& matrix, std::span<const int32_t> zero_points, Visit visit) {
  for (int64_t strip = 0; strip < strip_count(matrix); ++strip) {
    const int64_t first = strip * matrix.vector;
    const int64_t height = std::min<int64_t>(matrix.vector, matrix.rows - first);
    for (int64_t kept = matrix.offsets[strip]; kept < matrix.offsets[strip + 1]; ++kept) {
      for (int64_t row = 0; row < height; ++row) {
        visit(kept * matrix.vector + row, zero_points.empty() ? 0 : zero_points[first + row]);
      }
    }
  }
}

std::vector<int32_t> zero_points_in(const Arrays& parts) {
  const auto found = parts.find("zero_point");
  return found == parts.end() ? std::vector<int32_t>() : as_vector<int32_t>(found->second);
}

Arrays dense_parts(const Weight& weight, bool gate) {
  const auto [values, scale, zero_point] = weight.to_dense(gate);
  Arrays parts = {{"values", values}};
  if (is_byte(weight.dtype())) parts.insert({{"scale", scale}, {"zero_point", zero_point}});
  if (weight.pattern() == Pattern::two_four) {
    const std::vector zero_points = zero_points_in(parts);
    const TwoFourMatrix matrix = values.shape.rank() == 4
                                     ? compress_two_four_filter("values", values, zero_points)
                                     : compress_two_four("values", HostArray(values), zero_points);
    parts["values"] = matrix.values;
    parts["positions"] = matrix.positions;
  }
  return parts;
}

Arrays sparse_parts(const Weight& weight, bool gate) {
  const Projection projection = sparse_projection(weight, gate);
  const Matrix& matrix = projection.strips.value();
  const Array values(weight.dtype(), {std::ssize(matrix.indices), matrix.vector});
  std::ranges::fill(values.bytes(), std::byte{});
  for_each_value(matrix, projection.zero_points, [&](int64_t index, int32_t zero_point) {
    const float value = matrix.values[index];
    store_as(values.data, values.dtype, index, zero_point == 0 ? value : value + float(zero_point));
  });
  Arrays parts = {{"values", values},
                  {"offsets", as_array(DType::int64, matrix.offsets)},
                  {"columns", as_array(DType::int32, matrix.indices)}};
  if (is_byte(weight.dtype())) {
    parts["scale"] = as_array(DType::float32, projection.scales);
    parts["zero_point"] = as_array(weight.dtype(), projection.zero_points);
  }
  return parts;
}

/// An operand for `pack`; `held` keeps its arrays alive.
Operand read_dense(const WeightParts& parts, const std::string& prefix, Arrays& held) {
  for (const char* part : {"values", "positions", "scale", "zero_point"}) {
    const auto tensor = parts.tensors().find(prefix + part);
    if (tensor != parts.tensors().end()) held[part] = tensor->second.read();
  }
  if (parts.is_two_four()) {
    const Array dense(parts.dtype(), parts.shape());
    const TwoFourMatrix kept{held["values"], held["positions"]};
    if (dense.shape.rank() == 4) {
      expand_two_four_filter("positions", kept, zero_points_in(held), dense);
    } else {
      expand_two_four(prefix + "positions", kept, zero_points_in(held), dense);
    }
    held["values"] = dense;
  }
  const View values = held["values"];
  if (!is_byte(values.dtype)) return values;
  const auto by_row = [&](View vector) {
    while (vector.shape.rank() < values.shape.rank()) vector = with_new_axis(vector, 1);
    return vector;
  };
  return Quantized{values, by_row(held["scale"]), by_row(held["zero_point"]), parts.rotation()};
}

Projection read_sparse(const WeightParts& parts, const std::string& prefix) {
  const auto read = [&](const char* part) { return parts.tensors().at(prefix + part).read(); };
  Projection projection;
  if (is_byte(parts.dtype())) {
    projection.scales = as_vector<float>(read("scale"));
    projection.zero_points = as_vector<int32_t>(read("zero_point"));
  }
  for (const float scale : projection.scales) {
    if (!std::isfinite(scale)) fail(prefix, "scale holds ", scale, "; expected finite numbers");
  }
  const Array values = read("values");
  Matrix& matrix = projection.strips.emplace(Matrix{
      .rows = parts.shape()[0],
      .columns = parts.shape()[1],
      .vector = parts.vector(),
      .offsets = as_vector<int64_t>(read("offsets")),
      .indices = as_vector<int32_t>(read("columns")),
      .values = std::vector<float>(values.shape.elements()),
  });
  check_matrix(matrix, prefix + "offsets", prefix + "columns");
  for_each_value(matrix, projection.zero_points, [&](int64_t index, int32_t zero_point) {
    matrix.values[index] = load_as(values.data, values.dtype, index) - float(zero_point);
  });
  return projection;
}

/// Of a part of a 2:4 matrix or filter, which has `length` entries for each row or tap.
Shape two_four_shape(const Shape& weight, int64_t length) {
  if (weight.rank() == 2) return {weight[0], length};
  return {weight[0], weight[2], weight[3], length};
}

/// `[N, C, R, S]`, from the shape of a filter's stored values and the header's K.
Shape filter_shape(const Shape& values, int64_t depth, bool is_two_four) {
  if (!is_two_four) return values;
  const int64_t channels =
      depth / std::max<int64_t>(values[1], 1) / std::max<int64_t>(values[2], 1);
  return {values[0], channels, values[1], values[2]};
}

}  // namespace

void check_version(int64_t version) {
  if (version > format_version) {
    fail("has format version ", version, ", which is newer than version ", format_version,
         " that sievelet ", sievelet::version(), " reads; upgrade sievelet");
  }
  if (version < 1) fail("has format version ", version, "; expected 1 or later");
}

Arrays parts_of(const Weight& weight) {
  const Shape shape = weight.shape();
  const bool is_filter = shape.rank() == 4;
  const int64_t version =
      weight.rotation() != 0 || weight.pattern() == Pattern::two_four || is_filter ? 2 : 1;
  const int64_t depth = is_filter ? shape[1] * shape[2] * shape[3] : shape[1];
  std::vector<int64_t> header = {
      version, shape[0], depth, weight.vector(), weight.has_gate() ? 1 : 0, weight.rotation()};
  header.resize(fields_in(version));
  Arrays parts = {{"header", as_array(DType::int64, header)}};
  const auto take_apart = weight.vector() == dense_vector ? dense_parts : sparse_parts;
  for (const std::string& prefix : prefixes(weight.has_gate())) {
    for (const auto& [part, array] : take_apart(weight, !prefix.empty())) {
      parts[prefix + part] = array;
    }
  }
  return parts;
}

int64_t version_of(const Arrays& parts) { return parts.at("header").as<int64_t>()[version_field]; }

WeightParts::WeightParts(const std::function<const Tensor*(const std::string&)>& find) {
  const auto take = [&](const std::string& part, DTypes allowed) {
    const Tensor* tensor = find(part);
    if (tensor == nullptr) fail("the tensor \"", part, "\" is missing");
    const std::optional<DType> dtype = tensor->dtype();
    if (!dtype) fail(part, " is ", tensor->type, ", which no weight has");
    check_dtype(part, *dtype, allowed);
    tensors_[part] = *tensor;
    return View(nullptr, *dtype, tensor->shape());
  };
  const auto expect = [&](const std::string& part, DType dtype, const Shape& shape) {
    check_shape(part, take(part, {dtype}).shape, shape);
  };

  // A newer header may be longer, so its version counts before its shape.
  const Shape header_shape = take("header", {DType::int64}).shape;
  std::vector header = as_vector<int64_t>(tensors_["header"].read());
  const int64_t version = header.empty() ? 1 : header[version_field];
  check_version(version);
  check_shape("header", header_shape, {fields_in(version)});
  header.resize(fields);
  const auto field = [&](Field index, const char* name, int64_t highest) {
    if (header[index] < 0 || header[index] > highest) {
      fail("the header's ", name, " is ", header[index], "; expected 0 to ", highest);
    }
    return header[index];
  };
  shape_ = {field(rows_field, "N", max_extent / 2), field(depth_field, "K", max_extent / 2)};
  vector_ = static_cast<int>(field(vector_field, "vector", 128));
  has_gate_ = field(gate_field, "gate flag", 1) == 1;
  if (vector_ != dense_vector) check_vector(vector_);
  // Packing a dense weight walks each side, and without values the file's size bounds neither.
  constexpr int64_t longest_empty_side = int64_t{1} << 20;
  if (vector_ == dense_vector && std::min(shape_[0], shape_[1]) == 0 &&
      std::max(shape_[0], shape_[1]) > longest_empty_side) {
    fail("is empty, with shape ", shape_, "; expected no side longer than ", longest_empty_side);
  }

  const View values = take("values", operand_types);
  dtype_ = values.dtype;
  rotation_ = static_cast<int>(field(rotation_field, "rotation", max_rotation));
  check_rotation("values", rotation_, shape_);
  if (rotation_ != 0 && (vector_ != dense_vector || !is_byte(dtype_))) {
    fail("the header's rotation is ", rotation_,
         "; expected 0, but for dense int8 or uint8 values");
  }
  if (version > 1 && values.shape.rank() == 4) {
    const Shape shape = filter_shape(values.shape, shape_[1], find("positions") != nullptr);
    const Filter filter = Filter::of("values", shape);
    if (Shape{shape[0], filter.entries()} != shape_ || !is_byte(dtype_) || has_gate_ ||
        vector_ != dense_vector || rotation_ != 0) {
      fail("values has shape ", values.shape, "; expected an int8 or uint8 filter without gate, ",
           "vector or rotation, whose N and C R S are the header's ", shape_);
    }
    shape_ = shape;
  }
  for (const std::string& prefix : prefixes(has_gate_)) {
    if (is_byte(dtype_)) {
      expect(prefix + "scale", DType::float32, {shape_[0]});
      expect(prefix + "zero_point", dtype_, {shape_[0]});
    }
    if (vector_ == dense_vector && version > 1 && find("positions") != nullptr) {
      expect(prefix + "values", dtype_, two_four_shape(shape_, 2 * ceil_div(shape_[1], 4)));
      expect(prefix + "positions", DType::uint8, two_four_shape(shape_, ceil_div(shape_[1], 8)));
      continue;
    }
    if (vector_ == dense_vector) {
      expect(prefix + "values", dtype_, shape_);
      continue;
    }
    const int64_t kept = take(prefix + "columns", {DType::int32}).shape.elements();
    expect(prefix + "columns", DType::int32, {kept});
    expect(prefix + "offsets", DType::int64, {ceil_div(shape_[0], vector_) + 1});
    expect(prefix + "values", dtype_, {kept, vector_});
  }
}

Weight WeightParts::pack(const PackOptions& placement) const {
  if (vector_ != dense_vector) {
    return pack_sparse(dtype_, read_sparse(*this, ""),
                       has_gate_ ? std::optional(read_sparse(*this, "gate_")) : std::nullopt,
                       placement);
  }
  Arrays held;
  Arrays gate_held;
  PackOptions options = placement;
  options.vector = dense_vector;
  if (has_gate_) options.gate = read_dense(*this, "gate_", gate_held);
  options.pattern = is_two_four() ? Pattern::two_four : Pattern::dense;
  return sievelet::pack(read_dense(*this, "", held), options);
}

}  // namespace sievelet::store

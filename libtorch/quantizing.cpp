// Quantizing, alone or after a norm or an activation.
#include "core/views.hpp"
#include "ops/along_axes.hpp"
#include "ops/rowwise.hpp"
#include "products.hpp"
#include "sievelet/quantize.hpp"

namespace sievelet::libtorch {
namespace {

template <bool Quantizes>
struct Convert {
  Arguments& in;
  Tensor given = in.take<Tensor>();
  DType dtype = in.take_dtype();
  Parameters parameters{in};
  int64_t rotation = in.take<int64_t>();

  [[nodiscard]] Tensor run() const {
    const View x = view_of(given);
    const Result y(x.device, dtype, x.shape);
    if constexpr (Quantizes) {
      quantize(Scratch(x.device), x, parameters.of(y.view, rotation));
    } else {
      dequantize(Scratch(x.device), parameters.of(x, rotation), y.view);
    }
    return y.tensor;
  }
};

struct QuantizeDynamic {
  Arguments& in;
  Tensor given = in.take<Tensor>();
  DType dtype = in.take_dtype();
  Integers axes = in.take<Integers>();
  bool symmetric = in.take<bool>();
  int rotation = static_cast<int>(in.take<int64_t>());

  [[nodiscard]] Tensors run() const {
    const View x = view_of(given);
    const Shape groups = extents_along(x.shape, axes);
    const Result values(x.device, dtype, x.shape);
    const Result scales(x.device, DType::float32, groups);
    Quantized q{values.view, along_axes("scale", scales.view, x.shape, axes),
                dtype == DType::uint8 ? 128 : 0, rotation};
    Tensors results = {values.tensor, scales.tensor};
    if (!symmetric) {
      const Result zero_points(x.device, dtype, groups);
      q.zero_point = along_axes("zero_point", zero_points.view, x.shape, axes);
      results.push_back(zero_points.tensor);
    }
    quantize_dynamic(Scratch(x.device, quantize_dynamic_workspace(x, rotation)), x, q);
    return results;
  }
};

/// Each feature's tokens are contiguous and start a cache line, as sparse kernels read them best.
View feature_major_like(Device device, DType dtype, const Shape& shape) {
  const Shape tokens = leading(shape, -1);
  const int64_t pitch = round_up(tokens.elements(), int64_t{128});
  return {nullptr, dtype, shape, appended(row_major_strides(tokens), {pitch}), device};
}

/// What both row kernels begin with.
struct Rows {
  Arguments& in;
  Tensor x = in.take<Tensor>();
  DType dtype = in.take_dtype();
  std::optional<double> scale = in.take<std::optional<double>>();
  int64_t zero_point = in.take<int64_t>();
  int rotation = static_cast<int>(in.take<int64_t>());

  [[nodiscard]] Tensors run(RowwiseCall call, std::optional<DType> floats, bool sums,
                            bool feature_major) const {
    const Device device = call.x.device;
    const Shape& shape = call.x.shape;
    Tensors results;
    const auto keep = [&](const Result& result) {
      results.push_back(result.tensor);
      return result.view;
    };
    const auto add = [&](DType type, const Shape& extents) {
      return keep(Result(device, type, extents));
    };
    const View values =
        feature_major ? keep(Result(feature_major_like(device, dtype, shape))) : add(dtype, shape);
    Quantized& q = call.quantized.emplace(Quantized{values, 1, 0, rotation});
    call.is_dynamic = !scale;
    if (scale) {
      q.scale = *scale;
      q.zero_point = static_cast<double>(zero_point);
    } else {
      q.scale = with_new_axis(add(DType::float32, leading(shape, -1)), shape.rank() - 1);
    }
    if (floats) call.out = add(*floats, shape);
    if (sums) call.sum_out = add(call.x.dtype, shape);
    call.check(device);
    call.run(Scratch(device));
    return results;
  }
};

struct NormQuantize {
  Arguments& in;
  Rows rows{in};
  std::optional<DType> floats = in.take_optional_dtype();
  bool sums = in.take<bool>();
  OptionalTensor residual = in.take<OptionalTensor>();
  bool rms = in.take<bool>();
  double eps = in.take<double>();
  OptionalTensor weight = in.take<OptionalTensor>();
  OptionalTensor bias = in.take<OptionalTensor>();
  OptionalTensor gain = in.take<OptionalTensor>();
  OptionalTensor shift = in.take<OptionalTensor>();
  bool feature_major = in.take<bool>();

  [[nodiscard]] Tensors run() const {
    return rows.run({.x = view_of(rows.x),
                     .residual = view_of(residual),
                     .norm = rms ? Norm::rms : Norm::layer,
                     .eps = eps,
                     .weight = view_of(weight),
                     .bias = view_of(bias),
                     .scale = view_of(gain),
                     .shift = view_of(shift)},
                    floats, sums, feature_major);
  }
};

struct ActivateQuantize {
  Arguments& in;
  Rows rows{in};
  std::optional<std::string> activation = in.take<std::optional<std::string>>();
  OptionalTensor up = in.take<OptionalTensor>();

  [[nodiscard]] Tensors run() const {
    RowwiseCall call{.x = view_of(rows.x), .up = view_of(up)};
    if (activation) call.activation = activation_named(*activation);
    return rows.run(call, std::nullopt, false, false);
  }
};

}  // namespace

void define_quantizing(Library& schemas, Library& kernels) {
  const std::string converts =
      ", ScalarType dtype, Tensor? scales, float scale, Tensor? zero_points, float zero_point, "
      "int[] axes, int rotation) -> Tensor";
  const std::string rows =
      "(Tensor x, ScalarType dtype, float? scale, int zero_point, int rotation";
  define<Convert<true>>(schemas, kernels, "quantize", "(Tensor x" + converts);
  define<Convert<false>>(schemas, kernels, "dequantize", "(Tensor values" + converts);
  define<QuantizeDynamic>(
      schemas, kernels, "quantize_dynamic",
      "(Tensor x, ScalarType dtype, int[] axes, bool symmetric, int rotation) -> Tensor[]");
  define<NormQuantize>(
      schemas, kernels, "norm_quantize",
      rows +
          ", ScalarType? floats, bool sums, Tensor? residual, bool rms, float eps, "
          "Tensor? weight, Tensor? bias, Tensor? gain, Tensor? shift, *, "
          "bool feature_major=False) -> Tensor[]");
  define<ActivateQuantize>(schemas, kernels, "activate_quantize",
                           rows + ", str? activation, Tensor? up) -> Tensor[]");
}

}  // namespace sievelet::libtorch

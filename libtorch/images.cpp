// Convolutions and pooling. Results are channels-last, or some channels of a wider array.
#include "core/views.hpp"
#include "ops/along_axes.hpp"
#include "ops/conv_call.hpp"
#include "ops/image.hpp"
#include "ops/pooling.hpp"
#include "ops/product_call.hpp"
#include "products.hpp"

namespace sievelet::libtorch {
namespace {

/// Gives a result of this type and shape its place.
using Place = std::function<View(Device, DType, const Shape&)>;

/// Anything that broadcasts to `[B, C, H, W]`, as `[B, H, W, C]`.
View by_pixel(View view) {
  while (view.shape.rank() < 4) view = with_new_axis(view, 0);
  for (Shape* axes : {&view.shape, &view.strides}) {
    *axes = {(*axes)[0], (*axes)[2], (*axes)[3], (*axes)[1]};
  }
  return view;
}

HeightWidth pair_at(const char* name, const Integers& numbers, size_t first = 0) {
  if (numbers.size() < first + 2) fail(name, " has ", numbers.size(), " numbers; expected more");
  return {numbers[first], numbers[first + 1]};
}

struct Convolution {
  Arguments& in;
  WeightArguments w{in};
  Integers geometry = in.take<Integers>();
  bool per_pixel = in.take<bool>();
  std::optional<double> x_scale = in.take<std::optional<double>>();
  double x_zero_point = static_cast<double>(in.take<int64_t>());
  OptionalTensor channel_scales = in.take<OptionalTensor>();
  std::optional<double> result_scale = in.take<std::optional<double>>();  ///< only for the passes
  ProductInputs inputs{in};

  void run(const Place& place) const {
    const Weight weight = w.weight();
    const auto pair = [&](size_t first) { return pair_at("geometry", geometry, first); };
    const ConvOptions options{
        view_of(inputs.bias),
        inputs.epilogue(),
        {.stride = pair(0), .padding = pair(2), .dilation = pair(6), .padding_end = pair(4)}};
    if (per_pixel) return multiply_pixels(weight, options, place);
    Operand x = inputs.operand();
    std::optional<StaticGrid> grid;
    if (x_scale) {
      // Where no value is negative, uint8 has the same levels with no zero point.
      grid = x_zero_point == -128 ? StaticGrid{*x_scale, 0, DType::uint8}
                                  : StaticGrid{*x_scale, x_zero_point, DType::int8};
    }
    std::optional<Result> bytes;
    if (grid && channel_scales) {
      const View floats = view_of(inputs.x);
      bytes = Result::image(floats.device, grid->dtype, floats.shape);
      const Parameter scales =
          along_axes("scale", view_of(*channel_scales), floats.shape, Integers{1});
      quantize_image(Scratch(floats.device), floats, {bytes->view, scales, grid->zero_point});
      x = Quantized{bytes->view, grid->scale, grid->zero_point};
      grid.reset();
    }
    finish(ConvCall(x, weight, options, stream_of(weight.device()), grid), weight.device(), place);
  }

  void finish(const ConvCall& call, Device device, const Place& place) const {
    const View y = place(device, inputs.dtype.value_or(call.default_dtype()), call.result_shape());
    call.run(Scratch(device, call.workspace_bytes()), y);
  }

  /// A 1×1 kernel, as a product in which each pixel is a token.
  void multiply_pixels(const Weight& weight, const ConvOptions& given, const Place& place) const {
    View pixels = by_pixel(view_of(inputs.x));
    for (const int axis : {1, 2}) {
      pixels.shape[axis] = ceil_div(pixels.shape[axis], geometry[axis - 1]);
      pixels.strides[axis] *= geometry[axis - 1];
    }
    ProductOptions options{.bias = given.bias, .epilogue = given.epilogue};
    for (Epilogue::Step& step : options.epilogue.steps()) {
      for (Parameter* part :
           {&step.operand.values, &step.operand.scale, &step.operand.zero_point}) {
        if (part->array) part->array = by_pixel(*part->array);
      }
    }
    const Operand x(pixels);
    const Device device = weight.device();
    const ProductCall call(x, weight, options, false, stream_of(device));
    const Shape& shape = call.result_shape();
    const View y = place(device, inputs.dtype.value_or(call.default_dtype()),
                         {shape[0], shape[3], shape[1], shape[2]});
    call.run(Scratch(device, call.workspace_bytes()), by_pixel(y));
  }
};

struct MaxPool {
  Arguments& in;
  Tensor given = in.take<Tensor>();
  Integers kernel = in.take<Integers>();
  Integers stride = in.take<Integers>();
  Integers padding = in.take<Integers>();
  Integers dilation = in.take<Integers>();
  bool ceil_mode = in.take<bool>();

  void run(const Place& place) const {
    const View x = view_of(given);
    const PoolOptions options{
        pair_at("kernel", kernel),
        {pair_at("stride", stride), pair_at("padding", padding), pair_at("dilation", dilation)},
        ceil_mode};
    const View y = place(x.device, x.dtype, max_pool2d_shape(x.shape, options));
    max_pool2d(Scratch(x.device), x, y, options);
  }
};

template <class Operation>
struct IntoNew {
  Arguments& in;
  Operation operation{in};

  [[nodiscard]] Tensor run() const {
    std::optional<Result> result;
    operation.run([&](Device device, DType dtype, const Shape& shape) {
      return result.emplace(Result::image(device, dtype, shape)).view;
    });
    return result.value().tensor;
  }
};

template <class Operation>
struct IntoChannels {
  Arguments& in;
  Tensor wide = in.take<Tensor>();
  int64_t first = in.take<int64_t>();
  Operation operation{in};

  void run() const {
    operation.run([&](Device /*device*/, DType /*dtype*/, const Shape& shape) {
      return view_of(wide).slice(1, first, first + shape[1]);
    });
  }
};

template <class Operation>
void define_both(Library& schemas, Library& kernels, const std::string& name,
                 const std::string& arguments) {
  define<IntoNew<Operation>>(schemas, kernels, name, "(" + arguments + ") -> Tensor");
  define<IntoChannels<Operation>>(schemas, kernels, name + "_into",
                                  "(Tensor(a!) wide, int first, " + arguments + ") -> ()");
}

}  // namespace

void define_images(Library& schemas, Library& kernels) {
  define_both<Convolution>(schemas, kernels, "conv2d",
                           "Tensor weight, str layout, int[] geometry, bool per_pixel, "
                           "float? x_scale, int x_zero_point, Tensor? channel_scales, "
                           "float? result_scale, " +
                               std::string(product_schema));
  define_both<MaxPool>(
      schemas, kernels, "max_pool",
      "Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode");
}

}  // namespace sievelet::libtorch

#include "products.hpp"

#include "ops/product_call.hpp"

namespace sievelet::libtorch {
namespace {

/// Each op of an epilogue has this many places in `operands`, and as many in `constants`.
constexpr size_t places = 3;

Epilogue extended(const Epilogue& chain, std::string_view op, const Parameter& first,
                  const Parameter& second, const Parameter& third) {
  Operand operand;
  operand.values = first;
  if (first.array && is_byte(first.array->dtype)) operand = Quantized{*first.array, second, third};
  const auto number = [](const Parameter& given) { return static_cast<float>(given.number); };
  if (op == "add") return chain.add(operand);
  if (op == "mul") return chain.mul(operand);
  if (op == "sub") return chain.sub(operand);
  if (op == "div") return chain.div(operand);
  if (op == "rsub") return chain.sub(operand, Epilogue::Side::left);
  if (op == "rdiv") return chain.div(operand, Epilogue::Side::left);
  if (op == "minimum") return chain.minimum(operand);
  if (op == "maximum") return chain.maximum(operand);
  if (op == "leaky_relu") return chain.leaky_relu(number(first));
  if (op == "clamp") return chain.clamp(number(first), number(second));
  const std::string_view suffix = op.substr(op.find('_') + 1);
  if (op.starts_with("quantize_")) return chain.quantize(first, second, dtype_named(suffix));
  if (op.starts_with("gate_")) return chain.gate(activation_named(suffix), first.array);
  return chain.activate(activation_named(op));
}

struct Product {
  Arguments& in;
  WeightArguments w{in};
  ProductInputs inputs{in};
  int64_t rotation = in.take<int64_t>();
  bool feature_major = in.take<bool>();
  bool transpose_out = in.take<bool>();

  [[nodiscard]] Tensor run() const {
    const Weight weight = w.weight();
    const Operand x = inputs.operand(rotation);
    const ProductOptions options{.bias = view_of(inputs.bias),
                                 .epilogue = inputs.epilogue(),
                                 .transpose_out = transpose_out};
    const Device device = weight.device();
    const ProductCall call(x, weight, options, feature_major, stream_of(device));
    const Result y(device, inputs.dtype.value_or(call.default_dtype()), call.result_shape());
    call.run(Scratch(device, call.workspace_bytes()), y.view);
    return y.tensor;
  }
};

}  // namespace

Activation activation_named(std::string_view name) {
  using enum Activation;
  return choose<Activation>("an activation", name,
                            {{"gelu", gelu},
                             {"gelu_tanh", gelu_tanh},
                             {"relu", relu},
                             {"silu", silu},
                             {"sigmoid", sigmoid},
                             {"tanh", tanh}});
}

Operand ProductInputs::operand(int64_t rotation) const {
  const View values = view_of(x);
  return is_byte(values.dtype) ? Operand(parameters.of(values, rotation)) : Operand(values);
}

Epilogue ProductInputs::epilogue() const {
  if (operands.size() != places * ops.size() || constants.size() != operands.size()) {
    fail("operands and constants have ", operands.size(), " and ", constants.size(),
         " entries; expected ", places, " for each of the ", ops.size(), " ops of the epilogue");
  }
  Epilogue chain;
  for (size_t op = 0; op < ops.size(); ++op) {
    const auto at = [&](size_t place) {
      return either(operands[places * op + place], constants[places * op + place]);
    };
    chain = extended(chain, ops[op], at(0), at(1), at(2));
  }
  return chain;
}

void define_products(Library& schemas, Library& kernels) {
  define<Product>(schemas, kernels, "product",
                  "(Tensor weight, str layout, " + std::string(product_schema) +
                      ", int rotation=0, bool feature_major=False, bool transpose_out=False) "
                      "-> Tensor");
}

}  // namespace sievelet::libtorch

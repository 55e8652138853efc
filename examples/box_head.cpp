// A Faster R-CNN box head, from pooled features to detections, for any number of proposals: once
// with dense int8 layers and once with pruned ones. The weights are generated, not trained.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <random>
#include <sievelet/sievelet.hpp>

namespace sv = sievelet;
using sv::Array;
using sv::DType;
using sv::View;

namespace {

constexpr std::int64_t pooled = std::int64_t{256} * 7 * 7;
constexpr std::int64_t hidden = 1024;
constexpr std::int64_t classes = 91;
constexpr std::int64_t most_proposals = 1000;
constexpr std::int64_t most_detections = 100;

Array random_floats(const sv::Shape& shape, float mean, float deviation) {
  static std::mt19937 random(1);
  std::normal_distribution<float> normal(mean, deviation);
  Array values(DType::float32, shape);
  std::ranges::generate(values.as<float>(), [&] { return normal(random); });
  return values;
}

Array as_type(const View& floats, DType dtype) {
  const Array host = Array::copy_of(floats);
  Array result(dtype, host.shape);
  sv::convert({}, host, result);
  return result;
}

struct Layer {
  Array weight;  ///< float32, on the host
  Array bias;
  bool relu;
};

Layer random_layer(std::int64_t features, std::int64_t depth, bool relu) {
  const float deviation = std::sqrt(2.0F / static_cast<float>(depth));
  return {random_floats({features, depth}, 0, deviation), random_floats({features}, 0, 0.1F), relu};
}

Layer pruned(const Layer& layer) {
  const Array mask = sv::prune(layer.weight, 0.75, {.vector = 32}).mask;
  const Array weight = Array::copy_of(layer.weight);
  for (std::size_t i = 0; i < mask.bytes().size(); ++i) {
    weight.as<float>()[i] *= mask.as<bool>()[i] ? 1 : 0;
  }
  return {weight, layer.bias, layer.relu};
}

sv::Weight as_int8(const Array& weight, sv::Device device) {
  const Array values(DType::int8, weight.shape);
  const Array scales(DType::float32, {weight.shape[0], 1});
  const sv::Quantized quantized{values, scales};
  sv::quantize_dynamic({}, weight, quantized);
  return sv::pack(quantized, {.device = device});
}

/// The layers in plain float loops, for one proposal.
std::vector<float> reference(const std::vector<Layer>& layers, std::span<const float> features) {
  std::vector<float> x(features.begin(), features.end());
  for (const Layer& layer : layers) {
    std::vector<float> y(layer.bias.as<float>().begin(), layer.bias.as<float>().end());
    const float* weight = layer.weight.as<float>().data();
    for (float& sum : y) {
      for (const float input : x) sum += input * *weight++;
      if (layer.relu) sum = std::max(sum, 0.0F);
    }
    x = y;
  }
  return x;
}

/// Everything is packed and allocated once, for the most proposals; a call only launches.
class BoxHead {
 public:
  BoxHead(const std::vector<Layer>& layers, bool int8, DType dtype, sv::Device device)
      : device_(device) {
    std::size_t bytes = 0;
    for (const Layer& layer : layers) {
      const Packed& packed = layers_.emplace_back(Packed{
          int8 ? as_int8(layer.weight, device)
               : sv::pack(View(layer.weight), {.dtype = dtype, .device = device}),
          Array::copy_of(layer.bias, device), layer.relu ? sv::Epilogue().relu() : sv::Epilogue(),
          Array(dtype, {most_proposals, layer.weight.shape[0]}, device)});
      const View x(nullptr, dtype, {most_proposals, layer.weight.shape[1]}, device);
      bytes = std::max(bytes, sv::linear_workspace(x, packed.weight));
    }
    bytes = std::max(bytes, sv::detect_workspace(outputs().slice(1, 0, classes)));
    workspace_ = Array(DType::uint8, {static_cast<std::int64_t>(bytes)}, device);
  }

  /// Each proposal's class logits, then its box deltas for each class.
  [[nodiscard]] const View& outputs() const { return layers_.back().result; }

  /// Returns the number of detections.
  [[nodiscard]] std::int64_t detect(const View& features, const View& proposals) const {
    const sv::Context context{.device = device_, .workspace = workspace_.bytes()};
    View x = features;
    for (const Packed& layer : layers_) {
      const View y = layer.result.slice(0, 0, features.shape[0]);
      sv::linear(context, x, layer.weight, y, {.bias = layer.bias, .epilogue = layer.epilogue});
      x = y;
    }
    sv::detect(context, x.slice(1, classes, 5 * classes), x.slice(1, 0, classes),
               {boxes_, scores_, labels_, indices_, count_},
               {.anchors = proposals,
                .box_weights = {10, 10, 5, 5},
                .activation = sv::ScoreActivation::softmax,
                .background = 0,
                .score_threshold = 0.05,
                .image_size = {{800, 1333}}});
    return Array::copy_of(count_).as<std::int64_t>()[0];
  }

 private:
  struct Packed {
    sv::Weight weight;
    Array bias;
    sv::Epilogue epilogue;
    Array result;
  };

  sv::Device device_;
  std::vector<Packed> layers_;
  Array workspace_;
  Array boxes_{DType::float32, {most_detections, 4}, device_};
  Array scores_{DType::float32, {most_detections}, device_};
  Array labels_{DType::int64, {most_detections}, device_};
  Array indices_{DType::int64, {most_detections}, device_};
  Array count_{DType::int64, {}, device_};
};

/// Relative to the reference, over a few proposals spread through the call.
double error_of(const BoxHead& head, const std::vector<Layer>& layers, const Array& features,
                std::int64_t count) {
  double wrong = 0;
  double total = 0;
  for (std::int64_t row = count - 1; row >= 0; row -= count / 4 + 1) {
    const auto expected = reference(layers, features.as<float>().subspan(row * pooled, pooled));
    const Array got = as_type(head.outputs().select(0, row), DType::float32);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      wrong += std::pow(got.as<float>()[i] - expected[i], 2);
      total += std::pow(expected[i], 2);
    }
  }
  return std::sqrt(wrong / total);
}

bool run() {
  const sv::Device device = sv::devices().back();
  const DType dtype = device.is_cuda() ? DType::float16 : DType::float32;
  std::cout << "Faster R-CNN box head: 12544 -> 1024 -> 1024 -> 91 classes and boxes -> NMS\n"
            << "Its weights and inputs are generated, so the detections mean nothing.\n"
            << "Device: " << device << " (" << sv::describe(device) << ")\n";
  const std::vector<Layer> dense = {random_layer(hidden, pooled, true),
                                    random_layer(hidden, hidden, true),
                                    random_layer(5 * classes, hidden, false)};
  const std::vector<Layer> sparse = {pruned(dense[0]), pruned(dense[1]), dense[2]};
  const Array host_features = random_floats({most_proposals, pooled}, 0, 2);
  const Array features = Array::copy_of(as_type(host_features, dtype), device);
  const Array corners = random_floats({most_proposals, 4}, 400, 150);
  for (std::size_t i = 0; i < corners.as<float>().size(); i += 4) {
    for (const int axis : {0, 1}) {
      corners.as<float>()[i + axis + 2] = corners.as<float>()[i + axis] + 120;
    }
  }
  const Array proposals = Array::copy_of(corners, device);

  bool right = true;
  for (const bool int8 : {true, false}) {
    const std::vector<Layer>& layers = int8 ? dense : sparse;
    const BoxHead head(layers, int8, dtype, device);
    const auto call = [&](std::int64_t count) {
      return head.detect(features.slice(0, 0, count), proposals.slice(0, 0, count));
    };
    std::printf("\n%s\n  proposals  detections  time, ms  error against float\n",
                int8 ? "dense int8" : "75% sparse, in column vectors of 32");
    for (const std::int64_t count : {1, 37, 300, 731, 1000}) {
      call(count);  // a kernel is loaded on its first use
      const auto start = std::chrono::steady_clock::now();
      const std::int64_t found = call(count);
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      const double error = error_of(head, layers, host_features, count);
      right = right && error < (int8 ? 0.04 : 0.002);  // what 8 and 11 bits allow over three layers
      std::printf("  %9d  %10d  %8.3f  %18.4f%%\n", int(count), int(found), time.count(),
                  100 * error);
    }
  }
  std::cout << (right ? "\nEvery result agrees with the float reference.\n"
                      : "\nA result is WRONG.\n");
  return right;
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

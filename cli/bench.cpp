// A quick look at this machine, with cuBLAS as the only peer. The full comparison is in bench/.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench_utils/arrays.hpp"
#include "bench_utils/cublas.hpp"
#include "bench_utils/inputs.hpp"
#include "bench_utils/program.hpp"
#include "bench_utils/timing.hpp"
#include "commands.hpp"
#include "core/errors.hpp"

namespace sievelet::cli {
namespace {

using namespace bench_utils;

class Bench {
 public:
  explicit Bench(Device device) : device_(device) {}

  void time_int8(int64_t tokens, int64_t features, int64_t depth) {
    const Array weight = inputs_.array(DType::int8, {features, depth});
    const Array x = inputs_.array(DType::int8, {tokens, depth});
    const int sets =
        sets_for(device_, weight.bytes().size() + x.bytes().size() + 4 * tokens * features);
    const WeightCopies w(pack(View(weight), {.device = device_}), sets);
    const auto xs = copies(x, device_, sets);
    const auto residuals = copies(inputs_.array(DType::float16, {tokens, features}), device_, sets);
    const Array bias = Array::copy_of(inputs_.array(DType::float32, {features}), device_);
    const Array y(DType::float16, {tokens, features}, device_);
    const auto options_of = [&](int set, int64_t rows) {
      return ProductOptions{bias, Epilogue().relu().add(residuals[set].slice(0, 0, rows))};
    };
    const size_t bytes = linear_workspace(xs[0], w.weights[0], options_of(0, tokens));
    const Array workspace(DType::uint8, {static_cast<int64_t>(bytes)}, device_);
    const Context direct{.device = device_, .workspace = workspace.bytes()};
    const Array sums(DType::int32, y.shape, device_);
    linear(direct, xs[0], w.weights[0], sums);
    verify(is_product(x, weight.transposed(), sums));

    const auto layer = [&](const Context& context, int set, int64_t rows) {
      linear(context, Quantized{xs[set].slice(0, 0, rows), 1e-4}, w.weights[set],
             y.slice(0, 0, rows), options_of(set, rows));
    };
    const std::string size = join(tokens, " x ", features, " x ", depth);
    add("int8 layer with bias, ReLU and residual, " + size,
        time_us(device_, bytes, sets,
                [&](const Context& context, int set) { layer(context, set, tokens); }),
        dense_us(weight, x, true));
    if (!device_.is_cuda() || tokens < 256 || tokens > 512) return;
    std::vector<double> times;
    for (int64_t rows = tokens; rows > 0; --rows) {
      times.push_back(host_us([&] { layer(direct, 0, rows); }));
    }
    synchronize(direct);
    add("  host time of such a call, with a row count never seen", median(times), std::nullopt);
  }

  void time_sparse(int64_t features, int64_t depth, int64_t tokens) {
    const DType dtype = device_.is_cuda() ? DType::float16 : DType::float32;
    const Array dense = inputs_.array(DType::float32, {features, depth});
    const Array mask = prune(dense, 0.75, {.vector = 32}).mask;
    for (size_t i = 0; i < mask.bytes().size(); ++i) {
      dense.as<float>()[i] *= static_cast<float>(mask.as<uint8_t>()[i]);
    }
    const Array weight = converted(dense, dtype, Device::cpu());
    const Array x = inputs_.array(dtype, {depth, tokens});
    const int sets = sets_for(device_, weight.bytes().size() / 4 + x.bytes().size());
    const WeightCopies w(pack(View(weight), {.device = device_}), sets);
    const auto xs = copies(x, device_, sets);
    const Array y(dtype, {features, tokens}, device_);
    const double time = time_us(
        device_, spmm_workspace(w.weights[0], xs[0]), sets,
        [&](const Context& context, int set) { spmm(context, w.weights[set], xs[set], y); });
    verify(is_product(weight, x, y));
    add(join("spmm, V = 32, density 0.25, ", features, " x ", depth, " x ", tokens), time,
        dense_us(weight, x, false));
  }

  void time_nms(int64_t count) {
    const Array rows = inputs_.boxes(count);
    const auto keep = [&](Device device, double& time) {
      const Array there = Array::copy_of(rows, device);
      const Array indices(DType::int64, {count}, device);
      const Array kept(DType::int64, {}, device);
      time = time_us(device, nms_workspace(device, 1, count), 1, [&](const Context& context, int) {
        nms(context, there.slice(1, 0, 4), there.select(1, 4), {indices, kept},
            {.iou_threshold = 0.7});
      });
      return Array::copy_of(indices);
    };
    double time = 0;
    const Array on_cpu = keep(Device::cpu(), time);
    if (device_.is_cuda()) verify(std::ranges::equal(keep(device_, time).bytes(), on_cpu.bytes()));
    add(join("nms, ", count, " boxes"), time, std::nullopt);
  }

  void print(bool json) const {
    if (json) {
      std::cout
          << nlohmann::ordered_json{{"device", describe(device_)}, {"results", results_}}.dump(2)
          << '\n';
      return;
    }
    std::cout << describe(device_) << "\n\n" << std::fixed << std::setprecision(1);
    for (const auto& result : results_) {
      std::cout << std::left << std::setw(64) << result["work"].get<std::string>() << std::right
                << std::setw(10) << result["us"].get<double>() << " us";
      if (result.contains("cublas_fp16_us")) {
        std::cout << "   cuBLAS fp16: " << result["cublas_fp16_us"].get<double>() << " us";
      }
      std::cout << '\n';
    }
  }

 private:
  static void verify(bool right) {
    if (!right) {
      throw Error(Error::Kind::device, "a result is wrong; please report it with `sievelet info`");
    }
  }

  [[nodiscard]] std::optional<double> dense_us(const View& w, const View& x,
                                               bool token_major) const {
    if (!device_.is_cuda()) return std::nullopt;
    return cublas_us(device_, converted(w, DType::float16, Device::cpu()),
                     converted(x, DType::float16, Device::cpu()), token_major);
  }

  void add(const std::string& work, double time, std::optional<double> cublas) {
    results_.push_back({{"work", work}, {"us", time}});
    if (cublas) results_.back()["cublas_fp16_us"] = *cublas;
  }

  Device device_;
  Inputs inputs_;
  nlohmann::ordered_json results_;
};

}  // namespace

void BenchCommand::run() const {
  const Device chosen = bench_utils::choose_device(device);
  const int64_t many = chosen.is_cuda() ? 4096 : 128;
  Bench bench(chosen);
  bench.time_int8(1, 4096, 4096);
  bench.time_int8(384, 3072, 768);
  bench.time_int8(many, 768, 3072);
  bench.time_sparse(3072, 768, many);
  bench.time_nms(1000);
  bench.time_nms(6000);
  bench.print(json);
}

}  // namespace sievelet::cli

#include "bench_utils/timing.hpp"

#include <algorithm>
#include <chrono>

#include "device/gpu.hpp"

namespace sievelet::bench_utils {

int sets_for(Device device, std::size_t bytes) {
  const std::size_t beyond_cache = device.is_cuda() ? 150'000'000 : 20'000'000;
  return static_cast<int>(std::clamp<std::size_t>(beyond_cache / (bytes + 1) + 1, 2, 64));
}

std::vector<Array> copies(const View& array, Device device, int count) {
  std::vector<Array> all(count);
  std::generate(all.begin(), all.end(), [&] { return Array::copy_of(array, device); });
  return all;
}

WeightCopies::WeightCopies(const Weight& weight, int count)
    : buffers(copies(
          {weight.buffer().data(), DType::uint8, {std::ssize(weight.buffer())}, weight.device()},
          weight.device(), count)) {
  for (const Array& buffer : buffers) weights.push_back(weight.relocated(buffer.data));
}

double host_us(const std::function<void()>& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

double time_us(Device device, std::size_t workspace_bytes, int sets,
               const std::function<void(const Context&, int set)>& call) {
  constexpr int repeats = 7;
  const Array workspace(DType::uint8, {static_cast<std::int64_t>(workspace_bytes)}, device);
  if (device.is_cuda()) {
    const int calls = std::max(1, 16 / sets) * sets;
    const auto enqueue = [&](void* stream) {
      for (int i = 0; i < calls; ++i) call({device, stream, workspace.bytes()}, i % sets);
    };
    return median(gpu::time_replays(device, repeats, enqueue)) / calls;
  }
  std::vector<double> times(repeats);
  for (int i = 0; i < repeats; ++i) {
    times[i] = host_us([&] { call({device, nullptr, workspace.bytes()}, i % sets); });
  }
  return median(times);
}

}  // namespace sievelet::bench_utils

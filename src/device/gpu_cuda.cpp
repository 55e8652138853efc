#include <chrono>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "device/cuda_status.hpp"
#include "device/gpu.hpp"
#include "device/reported.hpp"

namespace sievelet::gpu {
namespace {

#ifdef SIEVELET_HAS_SM90
constexpr bool has_sm90_kernels = true;
#else
constexpr bool has_sm90_kernels = false;
#endif

Architecture architecture_of(int capability) {
  const char* variable = std::getenv("SIEVELET_KERNELS");
  const std::string_view asked = variable == nullptr ? "" : variable;
  if (!asked.empty() && asked != "sm80") {
    fail("SIEVELET_KERNELS is \"", asked, R"("; expected "sm80", or nothing)");
  }
  if (capability < 80) return Architecture::cpu;
  const bool runs_sm90 = has_sm90_kernels && capability == 90 && asked.empty();
  return runs_sm90 ? Architecture::sm90 : Architecture::sm80;
}

DeviceFacts query(int index) {
  const auto if_reported = [index](cudaDeviceAttr which) {
    int value = 0;
    if (cudaDeviceGetAttribute(&value, which, index) != cudaSuccess) cudaGetLastError();
    return value;
  };
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "query the device");
  const ReportedGpu gpu{.name = properties.name,
                        .capability = properties.major * 10 + properties.minor,
                        .sms = properties.multiProcessorCount,
                        .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
                        .l2_bytes = properties.l2CacheSize,
                        .kilohertz = if_reported(cudaDevAttrClockRate),
                        .memory_kilohertz = if_reported(cudaDevAttrMemoryClockRate),
                        .memory_bus_bits = properties.memoryBusWidth};
  return facts_from(gpu, architecture_of(gpu.capability));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return {event, cudaEventDestroy};
}

Owned<cudaGraphExec_t> capture(cudaStream_t stream, const std::function<void(void*)>& enqueue) {
  const auto end_capture = [stream] {
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(stream, &graph);
    return Owned<cudaGraph_t>(graph, cudaGraphDestroy);
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a capture");
  try {
    enqueue(stream);
  } catch (...) {
    end_capture();
    throw;
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, end_capture().get()), "capture a graph");
  return {executable, cudaGraphExecDestroy};
}

}  // namespace

const std::vector<DeviceFacts>& all() {
  static const std::vector<DeviceFacts> found = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    std::vector<DeviceFacts> facts;
    facts.reserve(count);
    for (int index = 0; index < count; ++index) facts.push_back(query(index));
    return facts;
  }();
  return found;
}

std::string absence() {
  int count = 0;
  return join("CUDA finds no GPU (", cudaGetErrorString(cudaGetDeviceCount(&count)), ")");
}

Scope::Scope(Device device) {
  int current = 0;
  check(cudaGetDevice(&current), "read the current device");
  if (current == device.index) return;
  check(cudaSetDevice(device.index), "select the device");
  previous_ = current;
}

Scope::~Scope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void* allocate(Device device, std::size_t bytes) {
  const Scope scope(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), join("allocate ", bytes, " bytes").c_str());
  return memory;
}

void release(void* memory) noexcept {
  const BesideCaptures beside_captures;
  cudaFree(memory);
}

void copy(Device device, void* to, const void* from, std::size_t bytes) {
  const Scope scope(device);
  check(cudaDeviceSynchronize(), "finish the device's work");
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy memory");
  check(cudaDeviceSynchronize(), "finish a copy");
}

std::int64_t* mapped_word() {
  thread_local const Owned<void*> word = [] {
    const BesideCaptures beside_captures;
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(std::int64_t), cudaHostAllocMapped | cudaHostAllocPortable),
          "map host memory");
    return Owned<void*>(memory, [](void* mapped) {
      const BesideCaptures at_thread_exit;
      return cudaFreeHost(mapped);
    });
  }();
  return static_cast<std::int64_t*>(word.get());
}

std::int64_t wait_for_count(const Context& context) {
  const volatile std::int64_t* word = mapped_word();
  const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (*word < 0 && std::chrono::steady_clock::now() < patience) {
  }
  if (*word < 0) gpu::synchronize(context);  // which also reports a failure
  return *word;
}

void synchronize(const Context& context) {
  const Scope scope(context.device);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream)),
        "finish the stream's work");
}

void drain(const Context& context) noexcept {
  try {
    const BesideCaptures beside_captures;
    const Scope scope(context.device);
    auto* stream = static_cast<cudaStream_t>(context.stream);
    cudaStreamCaptureStatus capture{};
    check(cudaStreamIsCapturing(stream, &capture), "query a stream");
    if (capture == cudaStreamCaptureStatusNone) gpu::synchronize(context);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next call reports a failed device
  }
}

std::uint64_t capture_id(const Context& context) {
  const Scope scope(context.device);
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(context.stream), &status, &id),
        "query a stream");
  return status == cudaStreamCaptureStatusActive ? id : 0;
}

std::vector<double> time_replays(Device device, int replays,
                                 const std::function<void(void* stream)>& enqueue) {
  const Scope scope(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "create a stream");
  const Owned<cudaStream_t> owned_stream(stream, cudaStreamDestroy);
  enqueue(stream);  // a peer may set itself up on its first call, which a capture forbids
  const auto graph = capture(stream, enqueue);
  const auto start = new_event();
  const auto stop = new_event();
  std::vector<double> times;
  for (int replay = 0; replay < replays; ++replay) {
    check(cudaEventRecord(start.get(), stream), "record an event");
    check(cudaGraphLaunch(graph.get(), stream), "replay a graph");
    check(cudaEventRecord(stop.get(), stream), "record an event");
    check(cudaEventSynchronize(stop.get()), "finish a replay");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "read a time");
    times.push_back(milliseconds * 1e3);
  }
  return times;
}

}  // namespace sievelet::gpu

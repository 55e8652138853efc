#pragma once

#include <atomic>

#include "device/cuda_status.hpp"
#include "device/facts.hpp"
#include "sievelet/context.hpp"

namespace sievelet::cuda {

struct Geometry {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
};

/// Lets `Kernel` have all of a block's shared memory and the largest clusters, once for each
/// device.
template <auto Kernel>
void lift_limits(Device device) {
  static std::atomic<uint64_t> allowed = 0;
  const uint64_t bit = device.index < 64 ? uint64_t{1} << device.index : 0;
  if ((allowed.load(std::memory_order_acquire) & bit) != 0) return;
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, Kernel), "load a kernel");
  const int bytes = facts_of(device).shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  gpu::check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "give a kernel its shared memory");
  if (facts_of(device).architecture == Architecture::sm90) {
    gpu::check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allow large clusters");
  }
  allowed.fetch_or(bit, std::memory_order_release);
}

/// Unless it is cooperative, the kernel must call `wait_for_previous_kernel`.
template <auto Kernel, class... Arguments>
void launch(const Context& context, const Geometry& geometry, const Arguments&... arguments) {
  if (geometry.shared_bytes > 0 || geometry.cluster > 1) lift_limits<Kernel>(context.device);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (geometry.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (facts_of(context.device).architecture == Architecture::sm90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (geometry.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(geometry.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(geometry.blocks)),
                                     dim3(geometry.threads),
                                     static_cast<size_t>(geometry.shared_bytes),
                                     static_cast<cudaStream_t>(context.stream),
                                     attributes,
                                     count};
  gpu::check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launch a kernel");
}

}  // namespace sievelet::cuda

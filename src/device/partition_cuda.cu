// Asking the driver which SMs and clusters a stream's kernels can have.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "device/cuda_status.hpp"
#include "device/gpu.hpp"

namespace sievelet::gpu {
namespace {

/// Null where the driver is older than green contexts.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, 12040, cudaEnableDefault) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  return reinterpret_cast<Function>(function);
}

struct Driver {
  PFN_cuStreamGetGreenCtx_v12040 green_context_of =
      driver_function<PFN_cuStreamGetGreenCtx_v12040>("cuStreamGetGreenCtx");
  PFN_cuGreenCtxGetDevResource_v12040 resource_of =
      driver_function<PFN_cuGreenCtxGetDevResource_v12040>("cuGreenCtxGetDevResource");
  PFN_cuCtxFromGreenCtx_v12040 as_context =
      driver_function<PFN_cuCtxFromGreenCtx_v12040>("cuCtxFromGreenCtx");
  PFN_cuCtxGetId_v12000 id_of = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
};

struct Partition {
  int device = -1;
  int sms = 0;                     ///< 0 for all of the device's
  unsigned long long context = 0;  ///< an id, since a later context may reuse a handle

  auto operator<=>(const Partition&) const = default;
};

Partition partition_of(Device device, cudaStream_t stream) {
  static const Driver driver;
  Partition partition{.device = device.index};
  CUgreenCtx green = nullptr;
  if (driver.green_context_of == nullptr ||
      driver.green_context_of(stream, &green) != CUDA_SUCCESS || green == nullptr) {
    return partition;
  }
  CUdevResource resource{};
  CUcontext context = nullptr;
  if (driver.resource_of(green, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS ||
      driver.as_context(&context, green) != CUDA_SUCCESS ||
      driver.id_of(context, &partition.context) != CUDA_SUCCESS) {
    throw Error(Error::Kind::device, "CUDA could not describe the stream's green context");
  }
  partition.sms = static_cast<int>(resource.sm.smCount);
  return partition;
}

/// Never launched. It stands for any kernel whose blocks take a whole SM each.
__global__ void whole_sm_kernel() {}

int largest_cluster(const DeviceFacts& facts, cudaStream_t stream) {
  check(cudaFuncSetAttribute(whole_sm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             facts.shared_bytes),
        "give a kernel its shared memory");
  check(cudaFuncSetAttribute(whole_sm_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow large clusters");
  for (unsigned size = std::min(facts.max_cluster, facts.sms); size > 1; --size) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config = {
        dim3(size), dim3(1024), static_cast<size_t>(facts.shared_bytes), stream, &cluster, 1};
    int resident = 0;
    if (cudaOccupancyMaxActiveClusters(&resident, whole_sm_kernel, &config) != cudaSuccess) {
      cudaGetLastError();  // a size that is too large may be an error rather than none resident
    } else if (resident > 0) {
      return static_cast<int>(size);
    }
  }
  return 1;
}

DeviceFacts query(Device device, cudaStream_t stream) {
  const Scope scope(device);  // which also decides what the null stream stands for
  const BesideCaptures beside_captures;
  DeviceFacts facts = all()[device.index];
  if (const int sms = partition_of(device, stream).sms; sms > 0) facts.sms = sms;
  if (facts.max_cluster > 1) facts.max_cluster = largest_cluster(facts, stream);
  return facts;
}

}  // namespace

const DeviceFacts& facts_on(Device device, void* stream) {
  const Partition partition = partition_of(device, static_cast<cudaStream_t>(stream));
  if (partition.sms == 0) return all()[device.index];
  thread_local std::pair<Partition, const DeviceFacts*> last;
  if (last.first == partition) return *last.second;

  static std::mutex mutex;
  static std::map<Partition, DeviceFacts> known;
  const std::scoped_lock lock(mutex);
  auto found = known.find(partition);
  if (found == known.end()) {
    found = known.emplace(partition, query(device, static_cast<cudaStream_t>(stream))).first;
  }
  last = {partition, &found->second};
  return found->second;
}

}  // namespace sievelet::gpu

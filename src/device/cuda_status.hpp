#pragma once

#include <cuda_runtime_api.h>

#include "core/errors.hpp"

namespace sievelet::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw Error(status == cudaErrorMemoryAllocation ? Error::Kind::memory : Error::Kind::device,
              join("CUDA could not ", action, ": ", cudaGetErrorString(status)));
}

}  // namespace sievelet::gpu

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

/// While it lives, this thread may free memory and wait for streams. By default such a call ends
/// every graph capture in the process.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace sievelet::gpu

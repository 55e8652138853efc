// The consumer loop of every `wgmma` kernel.
#pragma once

#include "cuda/arch/mma_sm90.cuh"
#include "cuda/common/pipeline.cuh"

namespace sievelet::cuda {

/// Multiplies `steps` stages, with one step's `wgmma` in flight while the next is issued.
///
/// `mma(stage, step)` fences and issues a step. `release(barrier)` gives a stage back to the
/// producers. `issued()` runs while the tensor cores finish the last step.
template <class Mma, class Release, class Issued>
SIEVELET_DEVICE void consume_stages(Pipeline& pipeline, int steps, Mma mma, Release release,
                                    Issued issued) {
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    mma(pipeline.stage(), step);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(previous);
    previous = pipeline.empty();
  }
  issued();
  wgmma_wait<0>();
  if (steps > 0) release(previous);
}

}  // namespace sievelet::cuda

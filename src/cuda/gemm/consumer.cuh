// The consumer loop of every `wgmma` kernel.
#pragma once

#include "cuda/arch/mma_sm90.cuh"
#include "cuda/common/pipeline.cuh"

namespace sievelet::cuda {

/// Multiplies `steps` stages, with `InFlight` steps' `wgmma` running while the next is issued.
///
/// `mma(stage, step)` fences and issues a step. `release(barrier)` gives a stage back to the
/// producers. `issued()` runs while the tensor cores finish the last step.
template <int InFlight = 1, class Mma, class Release, class Issued>
SIEVELET_DEVICE void consume_stages(Pipeline& pipeline, int steps, Mma mma, Release release,
                                    Issued issued) {
  static_assert(InFlight == 0 || InFlight == 1);
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    mma(pipeline.stage(), step);
    wgmma_commit();
    wgmma_wait<InFlight>();
    if (InFlight == 0) release(pipeline.empty());
    if (InFlight == 1 && step > 0) release(previous);
    previous = pipeline.empty();
  }
  issued();
  wgmma_wait<0>();
  if (InFlight == 1 && steps > 0) release(previous);
}

}  // namespace sievelet::cuda

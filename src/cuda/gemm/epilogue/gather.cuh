// What the epilogues of the L2 gather share. Each warp finishes its own part of a tile, through
// shared memory of its own.
#pragma once

#include "cuda/common/program_argument.cuh"
#include "cuda/gemm/sm90_kernel.cuh"
#include "cuda/sparse/tma_stores.cuh"
#include "cuda/sparse/warp_terms.cuh"

namespace sievelet::cuda {

template <bool Fused>
class GatherEpilogueBase : public EpilogueDefaults {
 public:
  using ProgramCopy = ProgramArgument<false>;
  using Params = CUtensorMap;

  SIEVELET_DEVICE GatherEpilogueBase(const Sm90Block& block, const Params& result)
      : block_(block), store_{block.memory, result} {}

  SIEVELET_DEVICE void initialize() const {
    if (Fused && stores_by_tma(block_.program)) prefetch_map(store_.result);
  }

  SIEVELET_DEVICE void drain() const {
    if (Fused) TmaStores::drain();
  }

 protected:
  template <class Subtiles>
  SIEVELET_DEVICE Subtiles subtiles(const SparseTile& tile, int feature, int warp) const {
    return {block_.product, block_.program, tile, feature,
            block_.epilogue_storage() + warp * block_.product.plan.staging_bytes};
  }

  const Sm90Block& block_;
  TmaStores store_;
};

/// The epilogue's subtiles have `features` features.
template <class Mainloop, template <bool> class Epilogue>
void launch_gather(const Context& context, const Product& product, const Program& program,
                   int features) {
  if (!fuses_epilogue(product, program)) {
    return launch_sm90<Mainloop, Epilogue<false>>(context, {}, {}, product, program);
  }
  launch_sm90<Mainloop, Epilogue<true>>(context, {}, result_map(product, program, features),
                                        product, program);
}

}  // namespace sievelet::cuda

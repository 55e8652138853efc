// The product with int8 strips of 64 or 128 rows on Hopper.
#include "cuda/gemm/epilogue/gather.cuh"
#include "cuda/gemm/mainloop/gather_int8.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_epilogue.cuh"

namespace sievelet::cuda {
namespace {

/// A warp finishes its 64 features as two both.
template <bool Fused>
class Int8GatherEpilogue : public GatherEpilogueBase<Fused> {
  using Bands = BandEpilogue<128, Stacking::features>;

 public:
  using GatherEpilogueBase<Fused>::GatherEpilogueBase;
  static constexpr int consumer_registers = 216;

  SIEVELET_DEVICE Bands::Terms prepare(const StripTile& strip, int warp) const {
    const SparseTile tile = strip.tokens(warp % 4 * subtile_tokens);
    const Bands both{this->template subtiles<Bands::Subtiles>(tile, strip.feature, warp)};
    const Bands::Terms terms = both.terms<Fused>();
    both.ask_for_operands<Fused>(this->store_);
    return terms;
  }

  SIEVELET_DEVICE void finish(const StripTile& strip, int warp, const Accumulators& acc,
                              const Bands::Terms& terms) const {
    const SparseTile tile = strip.tokens(warp % 4 * subtile_tokens);
    if (tile.token >= this->block_.product.x.columns) return;
    Accumulators by_band;
#pragma unroll
    for (int i = 0; i < 128; ++i) by_band[i / 16 % 2 * 64 + i / 32 * 16 + i % 16] = acc[i];
    const Bands both{this->template subtiles<Bands::Subtiles>(tile, strip.feature, warp)};
    both.finish<Fused>(by_band, terms, this->store_);
  }
};

}  // namespace

void gather_int8(const Context& context, const Product& product, const Program& program) {
  launch_gather<Int8GatherMainloop, Int8GatherEpilogue>(context, product, program, bands::features);
}

}  // namespace sievelet::cuda

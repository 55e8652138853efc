// The product with strips of 64 or 128 rows on Hopper.
#include "cuda/common/program_argument.cuh"
#include "cuda/gemm/mainloop/gather_sm90.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/engine_stores.cuh"
#include "cuda/sparse/sparse_shortcut.cuh"

namespace sievelet::cuda {
namespace {

constexpr int warp_features = 16;

/// Rows are tokens, and columns are a thread's two features.
template <int Count>
struct AccLayout {
  static constexpr int rows = Count / 2;
  static constexpr int columns = 2;
  static SIEVELET_DEVICE constexpr int at(int row, int column) {
    return row / 2 * 4 + column * 2 + row % 2;
  }
};

/// Float products have no other terms.
struct Biases {
  const WarpTerms& terms;

  template <Term, class Array>
  SIEVELET_DEVICE void of_rows(Array&) const {}

  template <Term Which>
  SIEVELET_DEVICE void of_columns(TermType<Which> (&values)[2]) const {
    for (int i = 0; i < 2; ++i) values[i] = terms.bias(lane_index() / 4 + 8 * i);
  }
};

template <bool Stores, bool ByToken>
SIEVELET_DEVICE void move_pairs(uint32_t (&pairs)[16], uint32_t memory, int patch) {
  const StagedPatch<ByToken ? 16 : patch_tokens> rows{memory};
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    move_matrices<Stores, ByToken>(
        pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], [&](int matrix, int row) {
          return ByToken ? rows.at(matrix / 2 * 8 + row, matrix % 2, patch * patch_tokens + 4 * i)
                         : rows.at(matrix % 2 * 8 + row, i / 2 + matrix / 2, patch * 16);
        });
  }
}

/// Each warp finishes its own features, through shared memory of its own.
template <bool Fused>
class GatherEpilogue : public EpilogueDefaults {
 public:
  using ProgramCopy = ProgramArgument<false>;
  using Params = CUtensorMap;
  /// The fused epilogue leaves the gather enough to keep a step's addresses in registers.
  static constexpr int consumer_registers = Fused ? 208 : 232;

  SIEVELET_DEVICE GatherEpilogue(const Sm90Block& block, const Params& result)
      : block_(block), outlet_{block.memory, result} {}

  SIEVELET_DEVICE void initialize() const {
    if (Fused && !block_.program.shortcut.quantizes) prefetch_map(outlet_.result);
  }

  SIEVELET_DEVICE WarpTerms prepare(const StripTile& strip, int warp) const {
    const SparseTile tile = strip.tokens();
    const auto patches = patches_of(strip, tile, warp);
    const WarpTerms terms =
        Fused ? WarpTerms(block_.product, block_.program, tile, patches.feature) : WarpTerms();
    patches.template ask_for_operands<Fused>(outlet_);
    return terms;
  }

  SIEVELET_DEVICE void finish(const StripTile& strip, int warp, const Accumulators& acc,
                              const WarpTerms& terms) const {
    const SparseTile tile = strip.tokens();
    if constexpr (Fused) {
      run_fused(patches_of(strip, tile, warp), acc, terms);
    } else {
      interpret(patches_of(strip, tile, warp), acc);
    }
  }

  SIEVELET_DEVICE void drain() const {
    if (Fused) EngineStores::drain();
  }

 private:
  using Patches = WarpPatches<warp_features>;

  SIEVELET_DEVICE Patches patches_of(const StripTile& strip, const SparseTile& tile,
                                     int warp) const {
    return {block_.product, block_.program, tile, strip.feature + warp % 4 * warp_features,
            block_.epilogue_storage() + warp * block_.product.plan.staging_bytes};
  }

  SIEVELET_DEVICE void run_fused(const Patches& patches, const Accumulators& acc,
                                 const WarpTerms& terms) const {
    const auto add_biases = [&]<int Count>(int, float(&values)[Count]) {
      apply_head<AccLayout<Count>>({.adds_bias = true}, Biases{terms}, values);
    };
    patches.take_shortcut(acc, outlet_, add_biases, [&](auto body) {
      with_constant<2>(patches.product.features_are_columns, [&](auto by_token) {
        body(pair_order<1>([](auto stores, uint32_t(&pairs)[16], uint32_t memory, int patch) {
          move_pairs<decltype(stores)::value, decltype(by_token)::value>(pairs, memory, patch);
        }));
      });
    });
  }

  static SIEVELET_DEVICE void interpret(const Patches& patches, const Accumulators& acc) {
    const Product& product = patches.product;
    const WarpStaging staging(shared_memory() + patches.staging);
#pragma unroll 1
    for (int chunk = 0; chunk < patches.parts(); ++chunk) {
      if (patches.tile.token + chunk * patch_tokens >= product.x.columns) break;
      with_constant<8>(2 * chunk + product.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; i += 2) {
          const int within = lane_index() / 4 + i / 2 % 2 * 8;
          const int token = lane_index() % 4 * 2 + i / 4 * 8;
          const float2 pair = {distinct_copy<at>(acc[at / 2 * 32 + i]),
                               distinct_copy<at>(acc[at / 2 * 32 + i + 1])};
          if constexpr (at % 2 == 0) {
            reinterpret_cast<float2&>(staging.at<64>(within, token)) = pair;
          } else {
            staging.at<16>(token, within) = pair.x;
            staging.at<16>(token + 1, within) = pair.y;
          }
        }
      });
      staging.finish_patch(patches.program,
                           patches.tile.patch(product, patches.feature, warp_features,
                                              chunk * patch_tokens, patch_tokens),
                           0);
    }
  }

  const Sm90Block& block_;
  EngineStores outlet_;
};

}  // namespace

void gather_sm90(const Context& context, const Product& product, const Program& program) {
  if (!has_sparse_shortcut(product, program)) {
    return launch_sm90<GatherMainloop, GatherEpilogue<false>>(context, {}, {}, product, program);
  }
  launch_sm90<GatherMainloop, GatherEpilogue<true>>(
      context, {}, result_map(product, program, warp_features), product, program);
}

}  // namespace sievelet::cuda

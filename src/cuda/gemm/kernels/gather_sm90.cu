// The product with 16-bit strips of 64 or 128 rows on Hopper.
#include "cuda/gemm/epilogue/gather.cuh"
#include "cuda/gemm/mainloop/gather_sm90.cuh"
#include "cuda/kernels.hpp"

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
SIEVELET_DEVICE void move_pairs(uint32_t (&pairs)[16], uint32_t memory, int subtile) {
  const StagedSubtile<ByToken ? 16 : subtile_tokens> rows{memory};
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    move_matrices<Stores, ByToken>(
        pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], [&](int matrix, int row) {
          return ByToken
                     ? rows.at(matrix / 2 * 8 + row, matrix % 2, subtile * subtile_tokens + 4 * i)
                     : rows.at(matrix % 2 * 8 + row, i / 2 + matrix / 2, subtile * 16);
        });
  }
}

template <bool Fused>
class GatherEpilogue : public GatherEpilogueBase<Fused> {
  using Base = GatherEpilogueBase<Fused>;
  using Base::block_, Base::store_;

 public:
  using Base::Base;
  /// The fused epilogue leaves the gather enough to keep a step's addresses in registers.
  static constexpr int consumer_registers = Fused ? 208 : 232;

  SIEVELET_DEVICE WarpTerms prepare(const StripTile& strip, int warp) const {
    const SparseTile tile = strip.tokens();
    const auto subtiles = subtiles_of(strip, tile, warp);
    const WarpTerms terms =
        Fused ? WarpTerms(block_.product, block_.program, tile, subtiles.feature) : WarpTerms();
    subtiles.template ask_for_operands<Fused>(store_);
    return terms;
  }

  SIEVELET_DEVICE void finish(const StripTile& strip, int warp, const Accumulators& acc,
                              const WarpTerms& terms) const {
    const SparseTile tile = strip.tokens();
    if constexpr (Fused) {
      run_fused(subtiles_of(strip, tile, warp), acc, terms);
    } else {
      interpret(subtiles_of(strip, tile, warp), acc);
    }
  }

 private:
  using Subtiles = WarpSubtiles<warp_features>;

  SIEVELET_DEVICE Subtiles subtiles_of(const StripTile& strip, const SparseTile& tile,
                                       int warp) const {
    return this->template subtiles<Subtiles>(tile, strip.feature + warp % 4 * warp_features, warp);
  }

  SIEVELET_DEVICE void run_fused(const Subtiles& subtiles, const Accumulators& acc,
                                 const WarpTerms& terms) const {
    const auto add_biases = [&]<int Count>(int, float(&values)[Count]) {
      apply_head<AccLayout<Count>>({.adds_bias = true}, Biases{terms}, values);
    };
    subtiles.run_fused(acc, store_, add_biases, [&](auto body) {
      with_constant<2>(subtiles.product.features_are_columns, [&](auto by_token) {
        body(pair_order<1>([](auto stores, uint32_t(&pairs)[16], uint32_t memory, int subtile) {
          move_pairs<decltype(stores)::value, decltype(by_token)::value>(pairs, memory, subtile);
        }));
      });
    });
  }

  static SIEVELET_DEVICE void interpret(const Subtiles& subtiles, const Accumulators& acc) {
    const Product& product = subtiles.product;
    const WarpStaging staging(shared_memory() + subtiles.staging);
#pragma unroll 1
    for (int chunk = 0; chunk < subtiles.parts(); ++chunk) {
      if (subtiles.tile.token + chunk * subtile_tokens >= product.x.columns) break;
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
      staging.finish_patch(subtiles.program,
                           subtiles.tile.patch(product, subtiles.feature, warp_features,
                                               chunk * subtile_tokens, subtile_tokens),
                           0);
    }
  }
};

}  // namespace

void gather_sm90(const Context& context, const Product& product, const Program& program) {
  launch_gather<GatherMainloop, GatherEpilogue>(context, product, program, warp_features);
}

}  // namespace sievelet::cuda

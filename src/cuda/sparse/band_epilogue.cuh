// From a band's accumulators to the result. Accumulator i is of slab i / 16, whose 16 tokens are
// `mma`'s rows, and of features i / 4 % 4 * 8 onwards.
#pragma once

#include "cuda/sparse/band_step.cuh"
#include "cuda/sparse/subtile_writer.cuh"
#include "cuda/sparse/warp_terms.cuh"

namespace sievelet::cuda {

/// A thread has `Count` accumulators: as many tokens of one band, or 64 tokens of each of two.
template <int Count, Stacking Along = Stacking::tokens>
struct BandEpilogue : WarpSubtiles<bands::features, Along> {
  using Subtiles = WarpSubtiles<bands::features, Along>;
  using Subtiles::product, Subtiles::program, Subtiles::tile, Subtiles::feature;

  struct Terms {
    WarpTerms of_band[Along == Stacking::features ? 2 : 1];
  };

  /// Before the products.
  template <bool Fused>
  [[nodiscard]] SIEVELET_DEVICE Terms terms() const {
    Terms terms;
#pragma unroll
    for (int band = 0; Fused && band < sizeof(Terms) / sizeof(WarpTerms); ++band) {
      terms.of_band[band] = {product, program, tile, this->first_feature(band)};
    }
    return terms;
  }

  template <bool Fused, class Store>
  SIEVELET_DEVICE void finish(const uint32_t (&acc)[Count], const Terms& terms,
                              const Store& store) const {
    if (feature >= product.layout.features) return;
    if constexpr (Fused) {
      this->run_fused(
          acc, store, [&](int part, auto& values) { run_heads(part, values, terms); },
          [&](auto body) { with_order(body); });
    } else {
      interpret(acc);
    }
  }

 private:
  using Pairs = uint32_t[bands::features];

  SIEVELET_DEVICE void interpret(const uint32_t (&acc)[Count]) const {
    const WarpStaging subtile(shared_memory() + this->staging);
#pragma unroll 1
    for (int chunk = 0; chunk < Count / 32; ++chunk) {
      const int first_token = this->first_token(chunk / 2) + chunk % 2 * 32;
      if (tile.token + first_token >= product.x.columns) continue;
      with_constant<Count / 16>(2 * chunk + product.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int token = token_in_slab(lane_index() / 4, i / 2 % 2) + i / 16 * 16;
          float& cell = at % 2 == 1 ? subtile.at<32>(token, feature_of(i))
                                    : subtile.at<32>(feature_of(i), token);
          cell = distinct_copy<at>(acc[at / 2 * 32 + i]);
        }
      });
      subtile.template finish_patch<Along == Stacking::features ? 2 : 4>(
          program,
          tile.patch(product, this->first_feature(chunk / 2), bands::features, first_token, 32),
          tile.split);
    }
  }

  template <class Body>
  SIEVELET_DEVICE void with_order(Body body) const {
    if (product.features_are_columns) {
      body(pair_order<1>([&](auto stores, Pairs& pairs, uint32_t memory, int subtile) {
        move_runs<decltype(stores)::value, true>(pairs, memory, subtile);
      }));
    } else if (paired()) {
      body(pair_order<2>([](auto stores, Pairs& pairs, uint32_t memory, int subtile) {
        move_token_pairs<decltype(stores)::value>(pairs, memory, subtile);
      }));
    } else {
      body(pair_order<1>([&](auto stores, Pairs& pairs, uint32_t memory, int subtile) {
        move_runs<decltype(stores)::value, false>(pairs, memory, subtile);
      }));
    }
  }

  /// Whether a thread's tokens are neighbours, as with bytes. One band of those has 128 tokens.
  [[nodiscard]] SIEVELET_DEVICE bool paired() const {
    return Along == Stacking::features || (Count == 128 && element_bytes(product) == 1);
  }

  /// Of `mma`'s row `8 * half + row`.
  [[nodiscard]] SIEVELET_DEVICE int token_in_slab(int row, int half) const {
    return paired() ? 2 * row + half : row + 8 * half;
  }

  static SIEVELET_DEVICE int feature_of(int i) {
    return i / 4 % 4 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  /// Rows are tokens, in pairs, and columns are the thread's 8 features.
  template <int Values>
  struct AccLayout {
    static constexpr int rows = Values / 8;
    static constexpr int columns = 8;
    static SIEVELET_DEVICE constexpr int at(int row, int column) {
      return row / 2 * 16 + column / 2 * 4 + row % 2 * 2 + column % 2;
    }
  };

  /// For `apply_head`, from subtile `part` on. Only paired tokens have terms. With `SharesScale`
  /// the compiler makes 8 products of scales, in place of one for each value.
  template <bool SharesScale>
  struct Reader {
    const WarpTerms& terms;
    int part;
    int lane;

    template <Term Which, int Rows>
    SIEVELET_DEVICE void of_rows(TermType<Which> (&values)[Rows]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const int token = row / 2 % 2 * 16 + lane / 4 * 2 + row % 2;
        if constexpr (Which != Term::scale) {
          values[row] = terms.zero_point(part + row / 8, row / 4 % 2, token);
        } else if constexpr (SharesScale) {
          values[row] = row == 0 ? terms.token_scale(0, 0, 0) : values[0];
        } else {
          values[row] = terms.token_scale(part + row / 8, row / 4 % 2, token);
        }
      }
    }

    template <Term Which>
    SIEVELET_DEVICE void of_columns(TermType<Which> (&values)[8]) const {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int feature = j / 2 * 8 + lane % 4 * 2 + j % 2;
        if constexpr (Which == Term::bias) values[j] = terms.bias(feature);
        if constexpr (Which == Term::scale) values[j] = terms.feature_scale(feature);
        if constexpr (Which == Term::sum) values[j] = terms.feature_sum(feature);
        if constexpr (Which == Term::zero_point) values[j] = 0;
      }
    }
  };

  template <int Values>
  SIEVELET_DEVICE void run_heads(int part, float (&values)[Values], const Terms& terms) const {
    if constexpr (Along == Stacking::tokens) {
      run_head(part, values, terms.of_band[0]);
    } else {
#pragma unroll
      for (int i = 0; i < Values / 64; ++i) {
        WarpTerms own = terms.of_band[0];
        if (part + i > 0) own.take_features_of(terms.of_band[1]);
        run_head(0, reinterpret_cast<float(&)[64]>(values[64 * i]), own);
      }
    }
  }

  template <int Values>
  SIEVELET_DEVICE void run_head(int part, float (&values)[Values], const WarpTerms& terms) const {
    using Acc = AccLayout<Values>;
    // Hoisted out of the loop over tiles, the lanes that the terms come from would take 12
    // registers.
    const int lane = kept_in_register(lane_index());
    const Reader<false> reader{terms, part, lane};
    if (!paired()) return apply_head<Acc>({.adds_bias = true}, reader, values);
    apply_head<Acc>({.corrects_rows = terms.corrects(program)}, reader, values);
    terms.shares_scale(product, program)
        ? apply_head<Acc>({.scales = true}, Reader<true>{terms, part, lane}, values)
        : apply_head<Acc>({.scales = true}, reader, values);
  }

  /// A run is 8 of `mma`'s rows, in all 32 features.
  template <bool Stores, bool ByToken>
  SIEVELET_DEVICE void move_runs(Pairs& pairs, uint32_t memory, int subtile) const {
    const StagedSubtile<ByToken ? bands::features : subtile_tokens> rows{memory};
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      uint32_t* four = pairs + run / 2 * 8 + run % 2;
      move_matrices<Stores, !ByToken>(four[0], four[2], four[4], four[6], [&](int matrix, int row) {
        return ByToken ? rows.at(token_in_slab(row, run % 2), matrix,
                                 subtile * subtile_tokens + run / 2 * 16)
                       : rows.at(8 * matrix + row, run, subtile * bands::features);
      });
    }
  }

  /// A thread's two rows are neighbouring tokens, so each pair is a word of a feature's row.
  template <bool Stores>
  static SIEVELET_DEVICE void move_token_pairs(Pairs& pairs, uint32_t memory, int subtile) {
    const StagedSubtile<subtile_tokens> rows{memory};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int below = subtile * bands::features + i / 2 % 4 * 8;
      const uint32_t address = rows.at(feature_of(i % 2), i / 8 * 2 + lane_index() / 16, below) +
                               lane_index() / 4 % 4 * 4;
      if constexpr (Stores) write_word(address, pairs[i]);
      if constexpr (!Stores) pairs[i] = read_word(address);
    }
  }
};

}  // namespace sievelet::cuda

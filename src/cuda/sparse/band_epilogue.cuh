// From a band's sums to the result. Sum i is of slab i / 16, whose 16 tokens are `mma`'s rows, and
// of features i / 4 % 4 * 8 onwards.
#pragma once

#include "cuda/sparse/patch_writer.cuh"
#include "cuda/sparse/sparse_shortcut.cuh"

namespace sievelet::cuda {

template <int Tokens>
struct BandEpilogue : WarpPatches<bands::features> {
  /// Before the products.
  template <bool Short>
  [[nodiscard]] SIEVELET_DEVICE WarpTerms terms() const {
    return Short ? WarpTerms(product, program, tile, feature) : WarpTerms();
  }

  template <bool Short, class Outlet>
  SIEVELET_DEVICE void finish(const uint32_t (&sums)[Tokens], const WarpTerms& terms,
                              const Outlet& outlet) const {
    if (feature >= product.layout.features) return;
    if constexpr (Short) {
      take_shortcut(
          sums, outlet, [&](int part, auto& values) { run_head(part, values, terms); },
          [&](auto body) { with_order(body); });
    } else {
      interpret(sums);
    }
  }

 private:
  using Pairs = uint32_t[bands::features];

  SIEVELET_DEVICE void interpret(const uint32_t (&sums)[Tokens]) const {
    const WarpStaging patch(shared_memory() + staging);
#pragma unroll 1
    for (int chunk = 0; chunk < Tokens / 32; ++chunk) {
      if (tile.token + chunk * 32 >= product.x.columns) break;
      with_constant<Tokens / 16>(2 * chunk + product.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int token = token_in_slab(lane_index() / 4, i / 2 % 2) + i / 16 * 16;
          float& cell =
              at % 2 == 1 ? patch.at<32>(token, feature_of(i)) : patch.at<32>(feature_of(i), token);
          cell = distinct_copy<at>(sums[at / 2 * 32 + i]);
        }
      });
      patch.finish_patch(program, tile.patch(product, feature, bands::features, chunk * 32, 32),
                         tile.split);
    }
  }

  template <class Body>
  SIEVELET_DEVICE void with_order(Body body) const {
    if (product.features_are_columns) {
      body(pair_order<1>([&](auto stores, Pairs& pairs, uint32_t memory, int patch) {
        move_runs<decltype(stores)::value, true>(pairs, memory, patch);
      }));
    } else if (paired()) {
      body(pair_order<2>([](auto stores, Pairs& pairs, uint32_t memory, int patch) {
        move_token_pairs<decltype(stores)::value>(pairs, memory, patch);
      }));
    } else {
      body(pair_order<1>([&](auto stores, Pairs& pairs, uint32_t memory, int patch) {
        move_runs<decltype(stores)::value, false>(pairs, memory, patch);
      }));
    }
  }

  /// Bytes, which come only in tiles of 128.
  [[nodiscard]] SIEVELET_DEVICE bool paired() const {
    return Tokens == 128 && is_byte(product.x.dtype);
  }

  /// Of `mma`'s row `8 * half + row`.
  [[nodiscard]] SIEVELET_DEVICE int token_in_slab(int row, int half) const {
    return paired() ? 2 * row + half : row + 8 * half;
  }

  static SIEVELET_DEVICE int feature_of(int i) {
    return i / 4 % 4 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  /// Rows are tokens, in pairs, and columns are the thread's 8 features.
  template <int Count>
  struct AccLayout {
    static constexpr int rows = Count / 8;
    static constexpr int columns = 8;
    static SIEVELET_DEVICE constexpr int at(int row, int column) {
      return row / 2 * 16 + column / 2 * 4 + row % 2 * 2 + column % 2;
    }
  };

  /// For `apply_head`, from patch `part` on. Only paired tokens have terms. With `SharesScale` the
  /// compiler makes 8 products of scales, in place of one for each value.
  template <bool SharesScale>
  struct Reader {
    const WarpTerms& terms;
    int part;

    template <Term Which, int Rows>
    SIEVELET_DEVICE void of_rows(TermType<Which> (&values)[Rows]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const int token = row / 2 % 2 * 16 + lane_index() / 4 * 2 + row % 2;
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
        const int feature = feature_of(j / 2 * 4 + j % 2);
        if constexpr (Which == Term::bias) values[j] = terms.bias(feature);
        if constexpr (Which == Term::scale) values[j] = terms.feature_scale(feature);
        if constexpr (Which == Term::sum) values[j] = terms.feature_sum(feature);
        if constexpr (Which == Term::zero_point) values[j] = 0;
      }
    }
  };

  template <int Count>
  SIEVELET_DEVICE void run_head(int part, float (&values)[Count], const WarpTerms& terms) const {
    using Acc = AccLayout<Count>;
    const Reader<false> reader{terms, part};
    if (!paired()) return apply_head<Acc>({.adds_bias = true}, reader, values);
    apply_head<Acc>({.corrects_rows = terms.corrects(program)}, reader, values);
    terms.shares_scale(product, program)
        ? apply_head<Acc>({.scales = true}, Reader<true>{terms, part}, values)
        : apply_head<Acc>({.scales = true}, reader, values);
  }

  /// A run is 8 of `mma`'s rows, in all 32 features.
  template <bool Stores, bool ByToken>
  SIEVELET_DEVICE void move_runs(Pairs& pairs, uint32_t memory, int patch) const {
    const StagedPatch<ByToken ? bands::features : patch_tokens> rows{memory};
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      uint32_t* four = pairs + run / 2 * 8 + run % 2;
      move_matrices<Stores, !ByToken>(four[0], four[2], four[4], four[6], [&](int matrix, int row) {
        return ByToken ? rows.at(token_in_slab(row, run % 2), matrix,
                                 patch * patch_tokens + run / 2 * 16)
                       : rows.at(8 * matrix + row, run, patch * bands::features);
      });
    }
  }

  /// A thread's two rows are neighbouring tokens, so each pair is a word of a feature's row.
  template <bool Stores>
  static SIEVELET_DEVICE void move_token_pairs(Pairs& pairs, uint32_t memory, int patch) {
    const StagedPatch<patch_tokens> rows{memory};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int below = patch * bands::features + i / 2 % 4 * 8;
      const uint32_t address = rows.at(feature_of(i % 2), i / 8 * 2 + lane_index() / 16, below) +
                               lane_index() / 4 % 4 * 4;
      if constexpr (Stores) write_word(address, pairs[i]);
      if constexpr (!Stores) pairs[i] = read_word(address);
    }
  }
};

}  // namespace sievelet::cuda

// Zero points, scales and bias: how every product kernel's accumulators become values.
#pragma once

#include "core/arithmetic.hpp"
#include "cuda/common/pieces.cuh"

namespace sievelet::cuda {

enum class Term { scale, zero_point, sum, bias };

template <Term Which>
using TermType = std::conditional_t<Which == Term::scale || Which == Term::bias, float, int32_t>;

/// What a `Head` asks for, in a kernel's own rows and columns.
struct HeadOps {
  bool corrects_rows = false;
  bool corrects_columns = false;
  bool scales = false;     ///< and adds the bias
  bool adds_bias = false;  ///< to float accumulators
  bool converted = false;  ///< the int32 sums need no correcting, and are floats already
};

/// An `AccLayout` of `Rows` pieces, one below another, in each of `Chunks` runs of columns.
template <int Rows, int Chunks = 1>
struct PieceLayout {
  static constexpr int rows = Rows;
  static constexpr int columns = Chunks * piece;
  static SIEVELET_DEVICE constexpr int at(int row, int column) {
    return (column / piece * Rows + row) * piece + column % piece;
  }
};

/// Turns the bits of a thread's accumulators into values, in place.
///
/// The thread has `AccLayout::rows` by `AccLayout::columns` of them, and `AccLayout::at` says which
/// is where. `terms.of_rows<Term>(array)` and `terms.of_columns<Term>(array)` load their terms.
template <class AccLayout, class Terms>
SIEVELET_DEVICE void apply_head(const HeadOps& ops, const Terms& terms,
                                float (&values)[AccLayout::rows * AccLayout::columns]) {
  constexpr int rows = AccLayout::rows;
  constexpr int columns = AccLayout::columns;
  const auto for_each_value = [&](auto body) {
#pragma unroll
    for (int i = 0; i < rows * columns; ++i) {
      body(values[AccLayout::at(i % rows, i / rows)], i % rows, i / rows);
    }
  };
  // Integer sums wrap, and come right as long as the true sum fits.
  const auto subtract = [&]<Term OfRow, Term OfColumn>() {
    int32_t down[rows];
    int32_t across[columns];
    terms.template of_rows<OfRow>(down);
    terms.template of_columns<OfColumn>(across);
    for_each_value([&](float& sum, int row, int column) {
      sum = __uint_as_float(word(sum) - uint32_t(down[row]) * uint32_t(across[column]));
    });
  };
  if (!ops.converted) {
    if (ops.corrects_rows) subtract.template operator()<Term::zero_point, Term::sum>();
    if (ops.corrects_columns) subtract.template operator()<Term::sum, Term::zero_point>();
  }
  float biases[columns];
  if (ops.scales) {
    // The loads go first, so that they are in flight together.
    float down[rows];
    float across[columns];
    terms.template of_rows<Term::scale>(down);
    terms.template of_columns<Term::scale>(across);
    terms.template of_columns<Term::bias>(biases);
    if (!ops.converted) for_each_value([](float& sum, int, int) { sum = __float_as_int(sum); });
    for_each_value([&](float& sum, int row, int column) {
      sum = fused(sum, down[row] * across[column], biases[column]);
    });
  } else if (ops.adds_bias) {
    terms.template of_columns<Term::bias>(biases);
    for_each_value([&](float& sum, int, int column) { sum += biases[column]; });
  }
}

}  // namespace sievelet::cuda

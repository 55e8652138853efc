// Bands times a few tokens, where reading the weights is all the work.
//
// A block takes one band and 16 tokens. Its warps share out the steps and gather x through the L1,
// with no pipeline to fill, then add their sums in a fixed order.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_gather.cuh"

namespace sievelet::cuda {
namespace {

constexpr int most_warps = 8;
constexpr int tokens = 16;

/// A warp's sums, as rows of the result with four words of padding.
using Partial = float[bands::features * (tokens + 4)];

/// Of the blocks that share a band, one asks the L2 for it.
SIEVELET_DEVICE bool leads(const SparseTile& tile) { return tile.token == 0 && tile.matrix == 0; }

/// How far ahead it asks. If it asked for everything, some warps would get nothing until the end,
/// and have all of their steps still to do.
constexpr int steps_ahead = 3;

template <DType X, int Strips>
struct StepSlots {
  LaneSlots<X> of[Strips];

  SIEVELET_DEVICE StepSlots(const Product& product, Step step) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) of[strip] = {product, step, strip, Strips};
  }
};

/// A lane's two neighbouring tokens, in any column of K.
template <DType X, bool TokenMajor>
class TokenPair {
 public:
  SIEVELET_DEVICE TokenPair(const Activations& x, const SparseTile& tile)
      : x_(x),
        token_(tile.token + lane_index() / 4 * 2),
        start_(x.data + tile.matrix * x.matrix_bytes +
               token_ * (TokenMajor ? x.row_bytes : int64_t{size_of(X)})) {}

  /// Zeros unless `is_kept`.
  [[nodiscard]] SIEVELET_DEVICE uint32_t in(uint32_t column, bool is_kept) const {
    const bool has_first = is_kept && token_ < x_.columns;
    if constexpr (TokenMajor) {
      const uint8_t* first = start_ + column * int64_t{2};
      const bool has_second = is_kept && token_ + 1 < x_.columns;
      return __byte_perm(load<2>(first, has_first), load<2>(first + x_.row_bytes, has_second),
                         0x5410);
    } else {
      return load<2 * size_of(X)>(start_ + column * x_.row_bytes, has_first);
    }
  }

 private:
  /// A branch round more than the load would make each wait for the one before.
  template <int Size>
  static SIEVELET_DEVICE uint32_t load(const uint8_t* from, bool exists) {
    return exists ? *in_global(reinterpret_cast<const Unsigned<Size>*>(from)) : 0;
  }

  const Activations& x_;
  int token_;
  const uint8_t* start_;
};

/// Multiplies `count` steps, one of which each of the first lanes knows.
template <DType X, int Strips, bool TokenMajor>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[4][4], const Product& product,
                                    const SparseTile& tile, Step mine, int count) {
  const TokenPair<X, TokenMajor> x(product.x, tile);
  StepSlots<X, Strips> next(product, step_in_lane(mine, 0));
  wait_for_previous_kernel();
#pragma unroll(Strips == 1 ? 2 : 1)
  for (int i = 0; i < count; ++i) {
    const StepSlots<X, Strips> slots = next;
    next = {product, step_in_lane(mine, i + 1)};
    if (lane_index() == i + steps_ahead && lane_index() < count && leads(tile)) {
      prefetch_range(values_of(product, mine), bands::step_bytes);
    }
    const uint4* words = values_of(product, step_in_lane(mine, i));
    const StepValues values{{__ldcs(words + lane_index()), __ldcs(words + 32 + lane_index())}};
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      uint32_t pair[4];
      arrange_pair<X>(pair, false, [&](int slot) {
        return x.in(slots.of[strip].row(slot), !slots.of[strip].is_empty(slot));
      });
#pragma unroll
      for (int eighth = strip * 4 / Strips; eighth < (strip + 1) * 4 / Strips; ++eighth) {
        values.multiply<X>(eighth, sums[eighth], pair);
      }
    }
  }
}

template <bool TokenMajor>
__global__ void __launch_bounds__(32 * most_warps, 4)
    bands_direct_kernel(const __grid_constant__ Product product,
                        const __grid_constant__ Program program) {
  auto* partial = reinterpret_cast<Partial*>(shared_memory());
  const int warps = blockDim.x / 32;
  const Layout& layout = product.layout;
  const SparseTile tile(product, blockIdx.x);
  const int warp = warp_index();
  const int feature = weight_array<int32_t>(product, layout.bands().order)[tile.across];
  const uint2 band = steps_of(product, layout.bands(), layout.bands().band_starts, tile.across);
  const Share share(band.y - band.x, warp, warps);
  let_next_kernel_start();

  uint32_t sums[4][4] = {};
  const auto patch_of = [&] { return tile.patch(product, feature, bands::features, 0, tokens); };
#pragma unroll 1
  for (int first = share.begin; first < share.end; first += 32) {
    const int count = min(share.end - first, 32);
    const Step mine = listed_step(product, band.x + first + min(lane_index(), count - 1));
    if (leads(tile) && lane_index() < count) {
      const int row_bytes = bands::row_bytes(product.x.dtype, layout.type.vector);
      prefetch_sector(product.weights + layout.bands().indices + size_t{mine.number} * row_bytes);
      if (lane_index() < steps_ahead) prefetch_range(values_of(product, mine), bands::step_bytes);
    }
    if (first == 0 && program.reads_arrays) prefetch_operands(program, patch_of());
    with_band_shape(product, [&](auto x_type, auto strips) {
      constexpr DType type = decltype(x_type)::value;
      if constexpr (!TokenMajor || size_of(type) == 2) {
        multiply_steps<type, decltype(strips)::value, TokenMajor>(sums, product, tile, mine, count);
      }
    });
  }
  wait_for_previous_kernel();  // for a warp without steps
  const Patch patch = patch_of();
  const int pitch = patch.columns + 4;
  const int token_pitch = product.features_are_columns ? pitch : 1;
  const int feature_pitch = product.features_are_columns ? 1 : pitch;
  float* mine =
      partial[warp] + lane_index() / 4 * 2 * token_pitch + lane_index() % 4 * 2 * feature_pitch;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    mine[i / 2 % 2 * token_pitch + (i / 4 * 8 + i % 2) * feature_pitch] =
        __uint_as_float(sums[i / 4][i % 4]);
  }
  __syncthreads();

  const int row = threadIdx.x >> (product.features_are_columns ? 2 : 1);
  const int column = threadIdx.x * piece & (patch.columns - 1);
  const Place place{patch.row + row, 1, patch.row + patch.rows, patch.column + column};
  finish<1>(program, place, [&](int, Piece& values) {
    add_up_pieces(values, warps, has_integer_sums(product), [&](int from, int half) {
      return reinterpret_cast<const float4*>(partial[from] + row * pitch + column)[half];
    });
  });
}

}  // namespace

void bands_direct(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const Geometry geometry{plan.blocks, 32 * plan.warps, plan.warps * int{sizeof(Partial)}};
  if (!plan.transposes_x)
    return launch<bands_direct_kernel<false>>(context, geometry, product, program);
  launch<bands_direct_kernel<true>>(context, geometry, with_tokens_as_columns(product), program);
}

}  // namespace sievelet::cuda

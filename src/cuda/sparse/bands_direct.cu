// Bands times a few tokens, where reading the weights is all the work.
//
// A block takes one band and 16 tokens. Its warps share out the steps and gather x through the L1,
// with no pipeline to fill, then add their sums in a fixed order.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_step.cuh"

namespace sievelet::cuda {
namespace {

constexpr int most_warps = 8;
constexpr int tokens = 16;

/// A warp's sums, as rows of the result with four words of padding.
using Partial = float[bands::features * (tokens + 4)];

struct Step {
  uint32_t number;
  uint32_t tile;  ///< of K
};

SIEVELET_DEVICE const uint4* values_of(const Product& product, Step step) {
  return weight_array<uint4>(product,
                             product.layout.values + size_t{step.number} * bands::step_bytes);
}

/// Of the blocks that share a band, one asks the L2 for it.
SIEVELET_DEVICE bool leads(const SparseTile& tile) { return tile.token == 0 && tile.matrix == 0; }

/// How far ahead it asks. If it asked for everything, some warps would get nothing until the end,
/// and have all of their steps still to do.
constexpr int steps_ahead = 3;

/// The rows of x that `mma` wants from one lane in a step. They are read a step early, so that the
/// gather is the only thing that a step waits for.
template <DType X, int Strips>
class LaneRows {
  static constexpr int runs = slots_of<X> / 8;

 public:
  SIEVELET_DEVICE LaneRows(const Product& product, Step step) : tile_(step.tile) {
    const auto* pairs = weight_array<uint16_t>(
        product, product.layout.indices + size_t{step.number} * Strips * slots_of<X>);
#pragma unroll
    for (int i = 0; i < Strips * runs; ++i) pairs_[i] = pairs[4 * i + lane_index() % 4];
  }

  /// A lane's two tokens, which start at `x`, in the slots of one strip.
  SIEVELET_DEVICE void gather(uint32_t (&to)[4], int strip, const uint8_t* x, int64_t row_bytes,
                              bool has_tokens) const {
    using Pair = std::conditional_t<is_byte(X), uint16_t, uint32_t>;
    const auto pair_in = [&](uint32_t row) -> uint32_t {
      if (!has_tokens || row >= depth_tile) return 0;
      return *in_global(reinterpret_cast<const Pair*>(x + (tile_ * depth_tile + row) * row_bytes));
    };
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const uint32_t first = pair_in(pairs_[strip * runs + run] & 0xFF);
      const uint32_t second = pair_in(pairs_[strip * runs + run] >> 8);
      if constexpr (is_byte(X)) {
        to[run] = first | second << 16;
      } else {
        to[2 * run] = __byte_perm(first, second, 0x5410);
        to[2 * run + 1] = __byte_perm(first, second, 0x7632);
      }
    }
    if constexpr (is_byte(X)) separate_token_pairs(to);
  }

 private:
  uint32_t tile_;
  uint32_t pairs_[Strips * runs];
};

/// Multiplies `count` steps, one of which each of the first lanes knows.
template <DType X, int Strips>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[4][4], const Product& product,
                                    const SparseTile& tile, Step mine, int count) {
  const int token = tile.token + lane_index() / 4 * 2;
  const uint8_t* x =
      product.x.data + tile.matrix * product.x.matrix_bytes + int64_t{token} * size_of(X);
  const auto step_at = [&](int i) -> Step {
    return {__shfl_sync(all_lanes, mine.number, i), __shfl_sync(all_lanes, mine.tile, i)};
  };
  LaneRows<X, Strips> next(product, step_at(0));
  wait_for_previous_kernel();
#pragma unroll(Strips == 1 ? 2 : 1)
  for (int i = 0; i < count; ++i) {
    const LaneRows<X, Strips> rows = next;
    next = {product, step_at(i + 1)};
    if (lane_index() == i + steps_ahead && lane_index() < count && leads(tile)) {
      prefetch_range(values_of(product, mine), bands::step_bytes);
    }
    const uint4* words = values_of(product, step_at(i));
    const StepValues values{{__ldcs(words + lane_index()), __ldcs(words + 32 + lane_index())}};
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      uint32_t gathered[4];
      rows.gather(gathered, strip, x, product.x.row_bytes, token < product.x.columns);
#pragma unroll
      for (int eighth = strip * 4 / Strips; eighth < (strip + 1) * 4 / Strips; ++eighth) {
        values.multiply<X>(eighth, sums[eighth], gathered);
      }
    }
  }
}

__global__ void __launch_bounds__(32 * most_warps, 4)
    bands_direct_kernel(const __grid_constant__ Product product,
                        const __grid_constant__ Program program) {
  auto* partial = reinterpret_cast<Partial*>(shared_memory());
  const int warps = blockDim.x / 32;
  const Layout& layout = product.layout;
  const SparseTile tile(product, blockIdx.x);
  const int warp = warp_index();
  const int feature = weight_array<int32_t>(product, layout.order)[tile.across];
  const uint2 band = steps_of(product, layout.band_starts, tile.across);
  const Share share(band.y - band.x, warp, warps);
  let_next_kernel_start();

  uint32_t sums[4][4] = {};
  const auto patch_of = [&] { return tile.patch(product, feature, bands::features, 0, tokens); };
#pragma unroll 1
  for (int first = share.begin; first < share.end; first += 32) {
    const int count = min(share.end - first, 32);
    const uint32_t place = band.x + first + min(lane_index(), count - 1);
    const auto listed = weight_array<bands::Step>(product, layout.band_steps)[place];
    const Step mine{place + listed.distance, listed.tile};
    if (leads(tile) && lane_index() < count) {
      const int row_bytes = bands::row_bytes(product.x.dtype, layout.strip);
      prefetch_sector(product.weights + layout.indices + size_t{mine.number} * row_bytes);
      if (lane_index() < steps_ahead) prefetch_range(values_of(product, mine), bands::step_bytes);
    }
    if (first == 0 && program.reads_arrays) prefetch_operands(program, patch_of());
    with_band_shape(product, [&](auto x_type, auto strips) {
      multiply_steps<decltype(x_type)::value, decltype(strips)::value>(sums, product, tile, mine,
                                                                       count);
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
    fill(values, 0);
#pragma unroll 2
    for (int from = 0; from < warps; ++from) {
      alignas(16) Piece part;
      const auto* fours = reinterpret_cast<const float4*>(partial[from] + row * pitch + column);
      reinterpret_cast<float4*>(part)[0] = fours[0];
      reinterpret_cast<float4*>(part)[1] = fours[1];
#pragma unroll
      for (int i = 0; i < piece; ++i)
        values[i] = add_sums(values[i], part[i], is_byte(product.x.dtype));
    }
  });
}

}  // namespace

void bands_direct(const Context& context, const Product& product, const Program& program) {
  // Idle warps would only keep the next kernel's blocks from moving in.
  const int64_t usual_steps = ceil_div(product.layout.steps, product.plan.feature_tiles);
  const auto warps = static_cast<int>(std::clamp<int64_t>(round_up(usual_steps, 2), 2, most_warps));
  launch<bands_direct_kernel>(
      context, {product.plan.blocks, 32 * warps, warps * int{sizeof(Partial)}}, product, program);
}

}  // namespace sievelet::cuda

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

/// A lane's two tokens, for the slots of one strip that `mma` wants from it.
template <DType X>
SIEVELET_DEVICE void gather_slots(uint32_t (&to)[4], const uint8_t* x, int64_t row_bytes,
                                  const uint8_t* slots, bool has_tokens) {
  using Pair = std::conditional_t<is_byte(X), uint16_t, uint32_t>;
  const auto pair_in = [&](uint32_t row) -> uint32_t {
    if (!has_tokens || row >= depth_tile) return 0;
    return *in_global(reinterpret_cast<const Pair*>(x + row * row_bytes));
  };
#pragma unroll
  for (int run = 0; run < slots_of<X> / 8; ++run) {
    const uint32_t rows = reinterpret_cast<const uint16_t*>(slots)[4 * run + lane_index() % 4];
    const uint32_t first = pair_in(rows & 0xFF);
    const uint32_t second = pair_in(rows >> 8);
    if constexpr (is_byte(X)) {
      to[run] = first | second << 16;
    } else {
      to[2 * run] = __byte_perm(first, second, 0x5410);
      to[2 * run + 1] = __byte_perm(first, second, 0x7632);
    }
  }
  if constexpr (is_byte(X)) separate_token_pairs(to);
}

template <DType X, int Strips>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[4][4], const Product& product,
                                    const SparseTile& tile, uint32_t begin, uint32_t end) {
  const Layout& layout = product.layout;
  const int token = tile.token + lane_index() / 4 * 2;
  const uint8_t* x =
      product.x.data + tile.matrix * product.x.matrix_bytes + int64_t{token} * size_of(X);
#pragma unroll(Strips == 1 ? 2 : 1)
  for (size_t step = begin; step < end; ++step) {
    const auto* words = weight_array<uint4>(product, layout.values + step * bands::step_bytes);
    const StepValues values{{__ldcs(words + lane_index()), __ldcs(words + 32 + lane_index())}};
    const int64_t depth = weight_array<uint32_t>(product, layout.step_tiles)[step] * depth_tile;
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      uint32_t gathered[4];
      gather_slots<X>(
          gathered, x + depth * product.x.row_bytes, product.x.row_bytes,
          weight_array<uint8_t>(product, layout.indices + (step * Strips + strip) * slots_of<X>),
          token < product.x.columns);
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
  // Each warp's sums, as rows of the result with four words of padding.
  __shared__ __align__(16) float partial[most_warps][bands::features * (tokens + 4)];
  const int warps = blockDim.x / 32;
  const Layout& layout = product.layout;
  const SparseTile tile(product, blockIdx.x);
  const int warp = warp_index();
  const uint32_t* offsets =
      weight_array<uint32_t>(product, layout.offsets) + int64_t{tile.across} * layout.depth_tiles();
  const int feature = weight_array<int32_t>(product, layout.order)[tile.across];
  const uint32_t first = offsets[0];
  const Share share(offsets[layout.depth_tiles()] - first, warp, warps);
  const size_t begin = first + share.begin;
  const Patch patch = tile.patch(product, feature, bands::features, 0, tokens);

  let_next_kernel_start();
  if (tile.token == 0 && tile.matrix == 0 && lane_index() == 0) {
    const int steps = min(share.size(), 16);
    const int row_bytes = step_row_bytes(product);
    prefetch_sector(product.weights + layout.step_tiles + begin * sizeof(uint32_t));
    prefetch_range(product.weights + layout.indices + begin * row_bytes, steps * row_bytes);
    prefetch_range(product.weights + layout.values + begin * bands::step_bytes,
                   steps * bands::step_bytes);
  }
  if (warp == 0 && program.reads_arrays) prefetch_operands(program, patch);
  wait_for_previous_kernel();

  uint32_t sums[4][4] = {};
  with_band_shape(product, [&](auto x_type, auto strips) {
    multiply_steps<decltype(x_type)::value, decltype(strips)::value>(sums, product, tile, begin,
                                                                     begin + share.size());
  });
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
  const auto warps = static_cast<int>(std::clamp<int64_t>(product.layout.longest, 2, most_warps));
  launch<bands_direct_kernel>(context, {product.plan.blocks, 32 * warps}, product, program);
}

}  // namespace sievelet::cuda

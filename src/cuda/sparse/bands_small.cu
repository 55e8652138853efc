// Bands in a product so small that its time is all latency, to a feature-major result.
//
// A block takes one band and 64 tokens. Each warp has one or two eighths of the band that share
// their columns, and a share of the steps. A lane gathers 8 neighbouring tokens from each of its
// rows, so its sums are pieces of the result as they stand. Weights are read before the previous
// kernel has ended.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_gather.cuh"

namespace sievelet::cuda {
namespace {

constexpr int pairs = piece / 2;                  ///< of tokens, in a lane
constexpr int band_pieces = bands::features / 4;  ///< of a band's result, in each lane

/// So many steps' gathers are in flight together.
constexpr int batch = 2;

/// One share's sums, in halves of pieces. Piece i is of feature i / 2 * 8 + i % 2 onwards.
using Partial = float4[band_pieces][2][32];
static_assert(sizeof(Partial) == bands::small_share_bytes);

/// A lane's weights for one step.
template <DType X, int Eighths>
struct LaneStep {
  /// The lane's tokens in each of its rows.
  using Tokens = std::conditional_t<size_of(X) == 1, uint2, uint4>;
  using Gathered = Tokens[lane_rows<X>];

  LaneSlots<X> slots;
  struct alignas(8 * Eighths) Values {
    uint2 of[Eighths];
  } values;

  SIEVELET_DEVICE void read(const Product& product, Step step, int eighth) {
    const int doublings = strip_doublings(product);
    slots = {product, step, eighth << doublings >> 2, 1 << doublings};
    const uint4* half = values_of(product, step) + eighth / 2 * 32 + lane_index();
    values = *reinterpret_cast<const Values*>(&half->x + eighth % 2 * 2);
  }

  /// `row_chunks` is the pitch of `x` in units of 16 bytes.
  SIEVELET_DEVICE void gather(Gathered& to, const uint8_t* x, uint32_t row_chunks,
                              bool wanted) const {
#pragma unroll
    for (int i = 0; i < lane_rows<X>; ++i) {
      const auto* row = reinterpret_cast<const uint4*>(x) + slots.row(i) * row_chunks;
      to[i] = wanted && !slots.is_empty(i) ? *in_global(reinterpret_cast<const Tokens*>(row))
                                           : Tokens{};
    }
  }

  SIEVELET_DEVICE void multiply(uint32_t (&sums)[Eighths][pairs][4], const Gathered& x) const {
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      uint32_t tokens[4];
      arrange_pair<X>(tokens, pair % 2 == 1,
                      [&](int i) { return (&x[i].x)[pair * size_of(X) / 2]; });
#pragma unroll
      for (int e = 0; e < Eighths; ++e)
        mma<X>(sums[e][pair], tokens, values.of[e].x, values.of[e].y);
    }
  }
};

/// Multiplies `count` steps, one of which each of the first lanes knows.
template <DType X, int Eighths>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[Eighths][pairs][4], const Product& product,
                                    const SparseTile& tile, int eighth, Step mine, int count) {
  using Lane = LaneStep<X, Eighths>;
  const int token = tile.token + lane_index() / 4 * piece;
  const uint8_t* x =
      product.x.data + tile.matrix * product.x.matrix_bytes + int64_t{token} * size_of(X);
  const auto row_chunks = static_cast<uint32_t>(product.x.row_bytes / 16);
  Lane next[batch];
  const auto read = [&](int first) {
#pragma unroll
    for (int j = 0; j < batch; ++j) next[j].read(product, step_in_lane(mine, first + j), eighth);
  };
  read(0);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int first = 0; first < count; first += batch) {
    Lane steps[batch];
    typename Lane::Gathered gathered[batch];
#pragma unroll
    for (int j = 0; j < batch; ++j) {
      steps[j] = next[j];
      steps[j].gather(gathered[j], x, row_chunks, token < product.x.columns && first + j < count);
    }
    if (first + batch < count) read(first + batch);
#pragma unroll
    for (int j = 0; j < batch; ++j) {
      if (first + j < count) steps[j].multiply(sums, gathered[j]);
    }
  }
}

template <DType X, int Eighths>
SIEVELET_DEVICE void multiply_share(const Product& product, const SparseTile& tile, uint2 band) {
  constexpr int parts = 4 / Eighths;
  const int warp = warp_index();
  const int eighth = warp % parts * Eighths;
  // The shares are interleaved, which takes no division.
  const int shares = product.plan.warps / parts;
  uint32_t sums[Eighths][pairs][4] = {};
#pragma unroll 1
  for (uint32_t first = band.x + warp / parts; first < band.y; first += 32 * shares) {
    const uint32_t place = first + lane_index() * shares;
    const int count = __popc(__ballot_sync(all_lanes, place < band.y));
    const Step mine = listed_step(product, place < band.y ? place : first);
    multiply_steps<X>(sums, product, tile, eighth, mine, count);
  }

  Partial& partial = reinterpret_cast<Partial*>(shared_memory())[warp / parts];
#pragma unroll
  for (int i = 0; i < 4 * Eighths; ++i) {
    const auto sum = [&](int at) {
      return __uint_as_float(sums[i / 4][i % 2 * 2 + at / 2][at % 2 * 2 + i / 2 % 2]);
    };
    partial[2 * eighth + i / 2][i % 2][lane_index()] = {sum(0), sum(1), sum(2), sum(3)};
  }
}

__global__ void __launch_bounds__(32 * bands::most_small_warps, 1)
    bands_small_kernel(const __grid_constant__ Product product,
                       const __grid_constant__ Program program) {
  const Layout& layout = product.layout;
  const SparseTile tile(product, blockIdx.x);
  const int feature = weight_array<int32_t>(product, layout.bands().order)[tile.across];
  const uint2 band = steps_of(product, layout.bands(), layout.bands().band_starts, tile.across);
  let_next_kernel_start();
  const auto patch_of = [&] { return tile.patch(product, feature, bands::features, 0, 8 * piece); };
  if (program.reads_arrays && warp_index() == 0) prefetch_operands(program, patch_of());

  with_dtype<DType::float16, DType::bfloat16, DType::int8, DType::uint8>(
      product.x.dtype, [&](auto x_type) {
        constexpr DType x = decltype(x_type)::value;
        bands::small_parts(layout.type.vector) == 4 ? multiply_share<x, 1>(product, tile, band)
                                                    : multiply_share<x, 2>(product, tile, band);
      });
  wait_for_previous_kernel();  // for a warp without steps
  const Patch patch = patch_of();
  const int shares = product.plan.shared_bytes / sizeof(Partial);
  __syncthreads();

  const auto* partial = reinterpret_cast<const Partial*>(shared_memory());
#pragma unroll 1
  for (int i = warp_index(); i < band_pieces; i += product.plan.warps) {
    const Place place{patch.row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2, 1,
                      patch.row + patch.rows, patch.column + lane_index() / 4 * piece};
    finish<1>(program, place, [&](int, Piece& values) {
      add_up_pieces(values, shares, has_integer_sums(product),
                    [&](int share, int half) { return partial[share][i][half][lane_index()]; });
    });
  }
}

}  // namespace

void bands_small(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  launch<bands_small_kernel>(context, {plan.blocks, 32 * plan.warps, plan.shared_bytes}, product,
                             program);
}

}  // namespace sievelet::cuda

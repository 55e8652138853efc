// Unstructured and float32 weights, on the CUDA cores.
//
// A warp takes one row, the longest first. Each lane owns a piece of tokens; where a tile has fewer
// pieces than the warp has lanes, groups of lanes share out the row's entries.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {
namespace {

template <DType X, class Index>
SIEVELET_DEVICE void multiply_row(Piece& sums, const Product& product, const uint8_t* x,
                                  int64_t begin, int count, int step) {
  constexpr int size = size_of(X);
  const Index* columns = weight_array<Index>(product, product.layout.strips().indices) + begin;
  const uint8_t* values = weight_array<uint8_t>(product, product.layout.values) + begin * size;
#pragma unroll 4
  for (int entry = 0; entry < count; entry += step) {
    Piece tokens;
    fetch_aligned<size>(x + uint32_t(columns[entry]) * uint64_t(product.x.row_bytes), 0, tokens);
    decode<X>(tokens);
    const float weight = load_as(values, X, entry);
#pragma unroll
    for (int i = 0; i < piece; ++i) sums[i] = fused(weight, tokens[i], sums[i]);
  }
}

__global__ void __launch_bounds__(256, 3)
    csr_kernel(const __grid_constant__ Product product, const __grid_constant__ Program program) {
  const Layout& layout = product.layout;
  const SparseTile tile(product, blockIdx.x);
  const int slot = tile.across * product.plan.tile_features + warp_index();
  let_next_kernel_start();
  const int feature =
      weight_array<int32_t>(product, layout.strips().order)[min(slot, layout.features - 1)];
  const int64_t* offsets = weight_array<int64_t>(product, layout.strips().offsets) + feature;
  const int lanes = product.plan.tile_tokens / piece;
  const int group = lane_index() / lanes;
  const int token = tile.token + lane_index() % lanes * piece;
  const int64_t begin = offsets[0] + group;
  const int count = token < product.x.columns ? int(offsets[1] - begin) : 0;
  wait_for_previous_kernel();
  if (slot >= layout.features) return;

  Piece sums = {};
  with_dtype<DType::float32, DType::float16, DType::bfloat16>(product.x.dtype, [&](auto x_type) {
    constexpr DType type = decltype(x_type)::value;
    const uint8_t* x =
        product.x.data + tile.matrix * product.x.matrix_bytes + int64_t{token} * size_of(type);
    if (layout.short_indices()) {
      return multiply_row<type, uint16_t>(sums, product, x, begin, count, 32 / lanes);
    }
    multiply_row<type, int32_t>(sums, product, x, begin, count, 32 / lanes);
  });
  for (int distance = lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(all_lanes, sum, distance);
  }
  if (group > 0) return;
  const int row = tile.matrix * layout.features + feature;
  finish<1>(program, {row, 1, row + 1, token}, [&](int, Piece& values) {
#pragma unroll
    for (int i = 0; i < piece; ++i) values[i] = sums[i];
  });
}

}  // namespace

void csr(const Context& context, const Product& product, const Program& program) {
  launch<csr_kernel>(context, {product.plan.blocks, 32 * product.plan.tile_features}, product,
                     program);
}

}  // namespace sievelet::cuda

// The dense int8 product on Hopper, for shapes with few tiles: few tokens, or a long K.
//
// A block makes one tile, with a warpgroup for each 64 tokens. The blocks of a cluster split K,
// and add their sums through each other's shared memory. Blocks are small enough for the next
// kernel's to move in beside them and start fetching their weights.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/linear/dense_tile.cuh"

namespace sievelet::cuda {
namespace {

/// What all blocks together ask the L2 for while the previous kernel drains. More would evict what
/// that kernel is still reading.
constexpr int early_weight_bytes = 16 << 20;

/// Fills the stages, from one thread. A stage is the tokens, then the weights. With fewer than 64
/// tokens `wgmma` reads on into the weights, for rows that are never stored.
class Loader {
 public:
  SIEVELET_DEVICE Loader(const CUtensorMap& x, const Product& product, const DenseTile& tile,
                         Share share, Pipeline pipeline)
      : x_(x),
        plan_(product.plan),
        token_(tile.token),
        weights_{tile.weights(product, 0), tile.weights(product, 1)},
        next_(share.begin),
        end_(share.end),
        pipeline_(pipeline) {}

  SIEVELET_DEVICE void prefetch_weights() const {
    const int count = plan_.tile_features / blocks::features;
    const int tiles = min(end_ - next_, early_weight_bytes / blocks::bytes / count / gridDim.x);
    for (int k = lane_index(); k < tiles; k += 32) {
      prefetch_range(weights_[0] + int64_t{next_ + k} * blocks::bytes, blocks::bytes);
      if (count > 1)
        prefetch_range(weights_[1] + int64_t{next_ + k} * blocks::bytes, blocks::bytes);
    }
  }

  SIEVELET_DEVICE void load_next() {
    if (next_ == end_) return;
    const int bytes = blocks::stage_bytes(plan_.tile_tokens, plan_.tile_features);
    const uint32_t stage = shared_address(shared_memory()) + pipeline_.stage() * bytes;
    const uint32_t w = stage + plan_.tile_tokens * depth_tile;
    const int64_t along = int64_t{next_} * blocks::bytes;
    pipeline_.wait_until_empty();
    expect_bytes(pipeline_.full(), bytes);
    load_bytes(w, weights_[0] + along, blocks::bytes, pipeline_.full());
    if (plan_.tile_features > blocks::features) {
      load_bytes(w + blocks::bytes, weights_[1] + along, blocks::bytes, pipeline_.full());
    }
    load_box(stage, x_, next_ * depth_tile, token_, 0, pipeline_.full());
    pipeline_.advance();
    ++next_;
  }

 private:
  const CUtensorMap& x_;
  const Plan& plan_;
  int token_;
  const uint8_t* weights_[2];
  int next_;
  int end_;
  Pipeline pipeline_;
};

template <DType X, int Features>
SIEVELET_DEVICE void multiply_share(uint32_t (&sums)[64], const Plan& plan, int depth_tiles,
                                    Pipeline pipeline, Loader& loader) {
  const int stage_bytes = blocks::stage_bytes(plan.tile_tokens, Features);
  const int warpgroup = warp_index() / 4;
#pragma unroll 1
  for (int k = 0; k < depth_tiles; ++k, pipeline.advance()) {
    pipeline.wait_until_full();
    const uint32_t stage = shared_address(shared_memory()) + pipeline.stage() * stage_bytes;
    const uint64_t x = swizzled_rows(stage + warpgroup * 64 * depth_tile);
    const uint64_t w = swizzled_rows(stage + plan.tile_tokens * depth_tile);
    begin_products();
#pragma unroll
    for (int depth = 0; depth < depth_tile; depth += 32) {
      wgmma<X, Features>(sums, x + (depth >> 4), w + (depth >> 4), k + depth);
    }
    commit_products();
    wait_for_products<1>();
    if (k > 0 && lane_index() == 0) pipeline.previous_empty().arrive();
    if (k > 0 && threadIdx.x == 0) loader.load_next();
    __syncwarp();
  }
  wait_for_products<0>();
  settle(sums);
}

__global__ void __launch_bounds__(256, 2)
    dense_cluster_kernel(const __grid_constant__ CUtensorMap x,
                         const __grid_constant__ Product product,
                         const __grid_constant__ Program program) {
  const Plan& plan = product.plan;
  const uint32_t memory = shared_address(shared_memory());
  const int rank = blockIdx.x % plan.cluster;
  const int warp = warp_index();
  const DenseTile tile(product, blockIdx.x / plan.cluster);
  const Share share(product.layout.depth_tiles(), rank, plan.cluster);
  const Pipeline pipeline(memory + plan.shared_bytes - barrier_bytes, plan.stages);
  Loader loader(x, product, tile, share, pipeline);

  if (threadIdx.x == 0) {
    prefetch_map(x);
    pipeline.initialize(1, blockDim.x / 32);
    publish_barriers();
  }
  if (warp == 1) loader.prefetch_weights();
  if (warp == 2 && rank == 0) prefetch_operands(program, tile.patch(product));
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < plan.stages; ++stage) loader.load_next();
  }
  __syncwarp();

  uint32_t sums[64];
  with_dtype<DType::int8, DType::uint8>(product.x.dtype, [&](auto x_type) {
    with_constant<2>(plan.tile_features / blocks::features - 1, [&](auto extra) {
      constexpr int features = (decltype(extra)::value + 1) * blocks::features;
      multiply_share<decltype(x_type)::value, features>(sums, plan, share.size(), pipeline, loader);
    });
  });

  // The sums replace the stages, four to a thread at a time.
  __syncthreads();
  const int row = tile.token + warp * 16 + lane_index() / 4;
  if (row < program.rows) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i * 8 >= plan.tile_features) break;
      reinterpret_cast<uint4*>(shared_memory())[i * blockDim.x + threadIdx.x] = {
          sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    }
  }
  if (plan.cluster > 1) synchronize_cluster();

#pragma unroll 1
  for (int chunk = 0; chunk < tile.chunks(); ++chunk) {
    if ((warp * tile.chunks() + chunk) % plan.cluster != rank) continue;
    const Place place{row, 8, program.rows, tile.column_of(chunk)};
    finish<2, true>(program, place, [&](int pass, float(&values)[2 * piece]) {
      const int first = 4 * DenseTile::chunk_for(pass, chunk);
      uint32_t totals[16] = {};
#pragma unroll 2
      for (int block = 0; block < plan.cluster; ++block) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 part =
              load_from_block(block, memory + ((first + i) * blockDim.x + threadIdx.x) * 16);
          totals[4 * i] += part.x, totals[4 * i + 1] += part.y;
          totals[4 * i + 2] += part.z, totals[4 * i + 3] += part.w;
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * piece; ++i) values[i] = __uint_as_float(totals[sum_index(i)]);
    });
  }
  if (plan.cluster > 1) meet_cluster();  // the others may still be reading this block's sums
}

}  // namespace

void dense_cluster(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const int threads = 128 * ceil_div(plan.tile_tokens, 64);
  launch<dense_cluster_kernel>(context, {plan.blocks, threads, plan.shared_bytes, plan.cluster},
                               tile_map(product.x, plan.tile_tokens), product, program);
}

}  // namespace sievelet::cuda

// The dense int8 product on Hopper, for shapes with many tiles.
//
// One warp feeds tiles of 128 tokens by 128 features to two warpgroups, which take them in turn:
// while one runs its epilogue, the other has the tensor cores. In a cluster of two, the blocks
// work on neighbouring features, and each loads half of their tokens for both.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/linear/dense_tile.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 3 * 128;
constexpr int tile_size = 128;
constexpr int stages = blocks::persistent_stages;
constexpr int stage_bytes = blocks::stage_bytes(tile_size, tile_size);
constexpr int half_bytes = 64 * depth_tile;  // a stage is two halves of x, then two of weights
constexpr int run_bytes = 8 * depth_tile;

struct Block {
  const Product& product;
  const Program& program;
  uint32_t memory = shared_address(shared_memory());
  Pipeline pipeline{memory + stages * stage_bytes, stages};

  [[nodiscard]] SIEVELET_DEVICE Turns turns() const {
    return {memory + stages * (stage_bytes + 16)};
  }
  [[nodiscard]] SIEVELET_DEVICE uint32_t stage() const {
    return memory + pipeline.stage() * stage_bytes;
  }
  [[nodiscard]] SIEVELET_DEVICE int tiles() const { return static_cast<int>(product.plan.tiles); }
  [[nodiscard]] SIEVELET_DEVICE DenseTile tile(int index) const {
    return {product, uint32_t(index)};
  }
};

SIEVELET_DEVICE void produce(Block block, const CUtensorMap& x) {
  const Product& product = block.product;
  const int depth_tiles = product.layout.depth_tiles();
  if (lane_index() < 2) {
    prefetch_range(block.tile(blockIdx.x).weights(product, lane_index()),
                   min(depth_tiles, stages) * blocks::bytes);
  }
  wait_for_previous_kernel();
  if (lane_index() != 0) return;
  for (int index = blockIdx.x; index < block.tiles(); index += gridDim.x) {
    const DenseTile tile = block.tile(index);
    const uint8_t* weights[2] = {tile.weights(product, 0), tile.weights(product, 1)};
#pragma unroll 1
    for (int k = 0; k < depth_tiles; ++k, block.pipeline.advance()) {
      block.pipeline.wait_until_empty();
      const Barrier full = block.pipeline.full();
      expect_bytes(full, stage_bytes);
      if (product.plan.cluster == 1) {
        load_box(block.stage(), x, k * depth_tile, tile.token, 0, full);
      } else {
        const int rank = blockIdx.x % 2;
        load_box_for_pair(block.stage() + rank * half_bytes, x, k * depth_tile,
                          tile.token + rank * 64, full);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_bytes(block.stage() + (2 + half) * half_bytes,
                   weights[half] + int64_t{k} * blocks::bytes, blocks::bytes, full);
      }
    }
  }
  // The other block of a pair signals our barriers until it has read every stage.
  for (int stage = 0; stage < stages; ++stage, block.pipeline.advance()) {
    block.pipeline.wait_until_empty();
  }
}

/// A spare warp asks for each tile's operands as its products begin.
SIEVELET_DEVICE void prefetch(const Block& block) {
  wait_for_previous_kernel();
  for (int index = blockIdx.x, turn = 0; index < block.tiles(); index += gridDim.x, ++turn) {
    if (turn > 0) block.turns().wait_for(turn);
    block.turns().pass_on(turn);
    prefetch_operands(block.program, block.tile(index).patch(block.product));
  }
}

template <DType X>
SIEVELET_DEVICE void multiply_tile(Block& block, uint32_t (&sums)[2][64], int turn) {
  const auto release = [&] {
    if (lane_index() < block.product.plan.cluster) {
      arrive_in_block(lane_index(), block.pipeline.previous_empty());
    }
  };
#pragma unroll 1
  for (int k = 0; k < block.product.layout.depth_tiles(); ++k, block.pipeline.advance()) {
    block.pipeline.wait_until_full();
    // The two products take alternate runs of 8 tokens, which leaves a thread's rows 8 apart.
    const uint64_t x = matrix_descriptor(block.stage(), 16, 2 * run_bytes, true);
    const uint64_t w = swizzled_rows(block.stage() + 2 * half_bytes);
    begin_products();
#pragma unroll
    for (int depth = 0; depth < depth_tile; depth += 32) {
      wgmma<X, tile_size>(sums[0], x + (depth >> 4), w + (depth >> 4), k + depth);
      wgmma<X, tile_size>(sums[1], x + ((run_bytes + depth) >> 4), w + (depth >> 4), k + depth);
    }
    commit_products();
    wait_for_products<1>();
    if (k > 0) release();
  }
  block.turns().pass_on(turn);
  wait_for_products<0>();
  release();
  settle(sums[0]);
  settle(sums[1]);
}

SIEVELET_DEVICE void consume(Block block, int warpgroup) {
  const int depth_tiles = block.product.layout.depth_tiles();
  wait_for_previous_kernel();
  for (int turn = warpgroup;; turn += 2) {
    const int index = blockIdx.x + turn * gridDim.x;
    if (index >= block.tiles()) break;
    DenseTile tile = block.tile(index);
    int row = tile.token + threadIdx.x % 128 / 32 * 32 + lane_index() / 4;
    pin(row);  // divided out while waiting, not between the products and the epilogue
    pin(tile.column);
    if (turn > 0) {
      block.pipeline.skip(depth_tiles);
      block.turns().wait_for(turn);
    }
    uint32_t sums[2][64] = {};
    settle(sums[0]);
    settle(sums[1]);
    with_dtype<DType::int8, DType::uint8>(block.product.x.dtype, [&](auto x_type) {
      multiply_tile<decltype(x_type)::value>(block, sums, turn);
    });

#pragma unroll 1
    for (int chunk = 0; chunk < tile.chunks(); ++chunk) {
      const Place place{row, 8, block.program.rows, tile.column_of(chunk)};
      finish<4, true>(block.program, place, [&](int pass, float(&values)[4 * piece]) {
        with_constant<4>(DenseTile::chunk_for(pass, chunk), [&](auto constant) {
          constexpr int at = decltype(constant)::value;
#pragma unroll
          for (int i = 0; i < 4 * piece; ++i) {
            values[i] = distinct_copy<at>(sums[i / 8 % 2][16 * at + sum_index(i / 16 * 8 + i % 8)]);
          }
        });
      });
    }
  }
}

__global__ void __launch_bounds__(threads, 1)
    dense_persistent_kernel(const __grid_constant__ CUtensorMap x,
                            const __grid_constant__ Product product,
                            const __grid_constant__ Program program) {
  const Block block{product, program};
  if (threadIdx.x == 0) {
    prefetch_map(x);
    block.pipeline.initialize(1, 4 * product.plan.cluster);
    // A turn passes when the other warpgroup's four warps and the prefetching one are ready.
    block.turns().initialize(5);
    publish_barriers();
  }
  __syncthreads();
  if (product.plan.cluster > 1) meet_cluster();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) produce(block, x);
    if (warp == 1) prefetch(block);
  } else {
    grow_registers<232>();
    consume(block, warp / 4 - 1);
  }
}

}  // namespace

void dense_persistent(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  launch<dense_persistent_kernel>(context, {plan.blocks, threads, plan.shared_bytes, plan.cluster},
                                  tile_map(product.x, tile_size / plan.cluster), product, program);
}

}  // namespace sievelet::cuda

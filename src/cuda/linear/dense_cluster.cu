// The dense int8 product on Hopper, for shapes with few tiles: few tokens, or a long K.
//
// A block makes one tile, with a warpgroup for each 64 tokens and a last warp that loads. The
// blocks of a cluster split K, and add their sums through each other's shared memory. Blocks are
// small enough for the next kernel's to move in beside them and set themselves up.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/linear/dense_shortcut.cuh"

namespace sievelet::cuda {
namespace {

struct Block {
  const Product& product;
  const Program& program;
  const Plan& plan = product.plan;
  uint32_t memory = shared_base();
  int consumers = int(blockDim.x) - 32;
  int rank = int(blockIdx.x % plan.cluster);
  DenseTile tile{product, blockIdx.x / plan.cluster};
  Share share{product.layout.depth_tiles(), rank, plan.cluster};
  /// A stage is the tokens, then the weights. With fewer than 64 tokens `wgmma` reads on into the
  /// weights, for rows that are never stored.
  Pipeline pipeline{memory, blocks::stage_bytes(plan.tile_tokens, plan.tile_features), plan.stages,
                    memory + plan.shared_bytes - barrier_bytes};

  [[nodiscard]] SIEVELET_DEVICE TileTerms& terms() const {
    return reinterpret_cast<TileTerms*>(shared_memory() + plan.shared_bytes - barrier_bytes)[-1];
  }

  /// Where a thread keeps four of its sums, once the stages are done with.
  [[nodiscard]] SIEVELET_DEVICE uint32_t sums_address(int quad) const {
    return memory + (quad * consumers + threadIdx.x) * 16;
  }
};

SIEVELET_DEVICE void produce(Block block, const CUtensorMap& x) {
  const Plan& plan = block.plan;
  Pipeline& pipeline = block.pipeline;
  const bool two_blocks = plan.tile_features > blocks::features;
  const int64_t start = int64_t{block.share.begin} * blocks::bytes;
  const uint8_t* first = block.tile.weights(block.product, 0) + start;
  const uint8_t* second = block.tile.weights(block.product, 1) + start;
  const int token_bytes = plan.tile_tokens * depth_tile;
  const int stage_bytes = blocks::stage_bytes(plan.tile_tokens, plan.tile_features);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int k = block.share.begin; k < block.share.end; ++k, pipeline.advance()) {
    const uint32_t w = pipeline.stage() + token_bytes;
    pipeline.wait_until_empty();
    expect_bytes(pipeline.full(), stage_bytes);
    load_box(pipeline.stage(), x, k * depth_tile, block.tile.token, 0, pipeline.full());
    load_bytes(w, first, blocks::bytes, pipeline.full());
    if (two_blocks) load_bytes(w + blocks::bytes, second, blocks::bytes, pipeline.full());
    first += blocks::bytes;
    second += blocks::bytes;
  }
  let_next_kernel_start();  // any sooner, and its blocks would take processors from this one's
}

template <DType X, int Features>
SIEVELET_DEVICE void multiply_share(const Block& block, int warpgroup) {
  Pipeline pipeline = block.pipeline;
  const int token_bytes = block.plan.tile_tokens * depth_tile;
  const bool releases = lane_index() == 0;
  uint32_t sums[Features / 2] = {};
  settle(sums);
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int k = 0; k < block.share.size(); ++k, pipeline.advance()) {
    const uint64_t x = swizzled_rows(pipeline.stage() + warpgroup * 64 * depth_tile);
    const uint64_t w = swizzled_rows(pipeline.stage() + token_bytes);
    pipeline.wait_until_full();
    begin_products();
#pragma unroll
    for (int depth = 0; depth < depth_tile; depth += 32) {
      wgmma<X, Features>(sums, x + (depth >> 4), w + (depth >> 4), 1);
    }
    commit_products();
    wait_for_products<1>();
    if (k > 0 && releases) previous.arrive();
    previous = pipeline.empty();
  }
  wait_for_products<0>();
  settle(sums);
  synchronize_consumers(block.consumers);
  if (threadIdx.x / 32 * 16 + lane_index() / 4 >= block.program.rows - block.tile.token) return;
#pragma unroll
  for (int quad = 0; quad < Features / 8; ++quad)
    write_words(block.sums_address(quad), sums + 4 * quad);
}

/// A thread's two rows of a chunk, added up over the cluster.
SIEVELET_DEVICE void add_up(const Block& block, int chunk, float (&values)[2 * piece]) {
  uint32_t totals[16] = {};
#pragma unroll 2
  for (int rank = 0; rank < block.plan.cluster; ++rank) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 part = load_from_block(rank, block.sums_address(4 * chunk + i));
      totals[4 * i] += part.x, totals[4 * i + 1] += part.y;
      totals[4 * i + 2] += part.z, totals[4 * i + 3] += part.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * piece; ++i) values[i] = __uint_as_float(totals[sum_index(i)]);
}

/// `Blocks` is 0 to interpret the program, 1 for its shortcut, and 2 for that with a gate.
template <int Blocks>
SIEVELET_DEVICE void consume(const Block& block, int warp) {
  const Program& program = block.program;
  const DenseTile& tile = block.tile;
  const int row = warp * 16 + lane_index() / 4;
  // The chunks of all warps are dealt out to the blocks in turn.
  const int cluster = block.plan.cluster;
  const int first_chunk = (block.rank + (cluster - 1) * warp * tile.chunks()) % cluster;
  const auto shortcut_for = [&](int chunk) {
    DenseShortcut<2, 1, (Blocks > 1 ? 2 : 1)> shortcut(
        program, tile, row, chunk * chunk_features + lane_index() % 4 * piece);
    shortcut.fetch_residual();
    return shortcut;
  };
  if (warp == 1 && block.rank == 0) prefetch_operands(program, tile.patch(block.product));
  wait_for_previous_kernel();
  if (Blocks > 0 && threadIdx.x < 128) block.terms().stage(program, tile, threadIdx.x);

  with_dtype<DType::int8, DType::uint8>(block.product.x.dtype, [&](auto x_type) {
    with_constant<2>(block.plan.tile_features / blocks::features - 1, [&](auto extra) {
      constexpr int features = (decltype(extra)::value + 1) * blocks::features;
      multiply_share<decltype(x_type)::value, features>(block, warp / 4);
    });
  });
  if (cluster > 1) synchronize_cluster();

#pragma unroll 1
  for (int chunk = first_chunk; chunk < tile.chunks(); chunk += cluster) {
    if (tile.token + row >= program.rows) break;
    if constexpr (Blocks == 0) {
      finish<2, true>(program, {tile.token + row, 8, program.rows, tile.column_of(chunk)},
                      [&](int pass, float(&values)[2 * piece]) {
                        add_up(block, DenseTile::chunk_for(pass, chunk), values);
                      });
    } else {
      auto shortcut = shortcut_for(chunk);
      float values[Blocks][2 * piece];
      add_up(block, chunk, values[0]);
      if constexpr (Blocks > 1) add_up(block, DenseTile::chunk_for(gate_pass, chunk), values[1]);
      shortcut.finish(values, block.terms());
    }
  }
  if (cluster > 1) meet_cluster();  // the others may still be reading this block's sums
}

template <int Blocks>
__global__ void __launch_bounds__(2 * 128 + 32, 2)
    dense_cluster_kernel(const __grid_constant__ CUtensorMap x,
                         const __grid_constant__ Product product,
                         const __grid_constant__ Program program) {
  const Block block{product, program};
  if (threadIdx.x == 0) {
    prefetch_map(x);
    block.pipeline.initialize(1, block.consumers / 32);
    publish_barriers();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < block.consumers / 32) return consume<Blocks>(block, warp);
  if (lane_index() == 0) produce(block, x);
}

}  // namespace

void dense_cluster(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const Geometry geometry{plan.blocks, 128 * ceil_div(plan.tile_tokens, 64) + 32, plan.shared_bytes,
                          plan.cluster};
  const CUtensorMap x = tile_map(product.x, plan.tile_tokens);
  if (!program.shortcut.applies) {
    return launch<dense_cluster_kernel<0>>(context, geometry, x, product, program);
  }
  if (program.gated) return launch<dense_cluster_kernel<2>>(context, geometry, x, product, program);
  launch<dense_cluster_kernel<1>>(context, geometry, x, product, program);
}

}  // namespace sievelet::cuda

// The band kernel on Hopper: the copy engine brings the tiles of x.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_warp.cuh"
#include "cuda/sparse/cluster_sums.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 128 + band_threads;

struct EngineCopies {
  static constexpr bool hopper = true;
  const Product& product;
  uint32_t memory = shared_base();
  Pipeline pipeline = band_pipeline(product, memory);

  SIEVELET_DEVICE void start() {}

  SIEVELET_DEVICE uint32_t acquire() const {
    pipeline.wait_until_full();
    return pipeline.stage();
  }

  SIEVELET_DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) pipeline.empty().arrive();
    pipeline.advance();
  }

  /// Whether this block is the one to finish the warp's sums.
  template <int Count>
  SIEVELET_DEVICE bool add_shares(uint32_t (&sums)[Count], int warp) const {
    return product.plan.cluster == 1 ||
           add_across_cluster(sums, Count, is_byte(product.x.dtype), memory, product.plan.cluster,
                              warp, bands::per_block);
  }

  SIEVELET_DEVICE void produce(const CUtensorMap& x) {
    const int halves = band_stage_bytes(product) / bands::half_bytes;
    wait_for_previous_kernel();
    for (int index = blockIdx.x; index < product.plan.tiles; index += gridDim.x) {
      const SparseTile tile(product, index);
      const Share share = tile.share_of(product, product.layout.depth_tiles());
      for (int k = share.begin; k < share.end; ++k, pipeline.advance()) {
        pipeline.wait_until_empty();
        expect_bytes(pipeline.full(), halves * depth_tile * 128);
        for (int half = 0; half < halves; ++half) {
          load_box(pipeline.stage() + half * bands::half_bytes, x, tile.token + half * 64,
                   k * depth_tile, tile.matrix, pipeline.full());
        }
      }
    }
  }
};

template <int Tokens, bool Short>
__global__ void __launch_bounds__(threads, 1)
    bands_sm90_kernel(const __grid_constant__ CUtensorMap x,
                      const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  EngineCopies feed{product};
  if (threadIdx.x == 0) {
    prefetch_map(x);
    feed.pipeline.initialize(1, bands::per_block);
    publish_barriers();
  }
  clear_zero_rows(product);
  __syncthreads();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<24>();
    if (threadIdx.x == 0) feed.produce(x);
  } else {
    grow_registers<240>();
    BandWarp<Tokens, Short, EngineCopies>(product, program, feed, feed.memory, warp - 4).run();
  }
}

}  // namespace

void bands_sm90(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  with_band_variant(product, program, [&]<int Tokens, bool Short>() {
    launch<bands_sm90_kernel<Tokens, Short>>(
        context, {plan.blocks, threads, plan.shared_bytes, plan.cluster},
        tile_map(product.x, depth_tile), product, program);
  });
}

}  // namespace sievelet::cuda

// The band kernel on Hopper: the copy engine brings the tiles of x.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_warp.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 128 + band_threads;

struct EngineCopies {
  Pipeline pipeline;
  int stage_bytes;

  [[nodiscard]] SIEVELET_DEVICE uint32_t address() const {
    return shared_address(shared_memory()) + pipeline.stage() * stage_bytes;
  }

  SIEVELET_DEVICE void start() {}

  SIEVELET_DEVICE uint32_t acquire() const {
    pipeline.wait_until_full();
    return address();
  }

  SIEVELET_DEVICE void release() {
    pipeline.advance();
    __syncwarp();
    if (lane_index() == 0) pipeline.previous_empty().arrive();
  }

  SIEVELET_DEVICE void produce(const Product& product, const CUtensorMap& x) {
    const int halves = stage_bytes / bands::half_bytes;
    wait_for_previous_kernel();
    for (int index = blockIdx.x; index < product.plan.tiles; index += gridDim.x) {
      const SparseTile tile(product, index);
      const Share share(product.layout.depth_tiles(), tile.split, product.plan.splits);
      for (int k = share.begin; k < share.end; ++k, pipeline.advance()) {
        pipeline.wait_until_empty();
        expect_bytes(pipeline.full(), halves * depth_tile * 128);
        for (int half = 0; half < halves; ++half) {
          load_box(address() + half * bands::half_bytes, x, tile.token + half * 64, k * depth_tile,
                   tile.matrix, pipeline.full());
        }
      }
    }
  }
};

template <int Tokens>
__global__ void __launch_bounds__(threads, 1)
    bands_sm90_kernel(const __grid_constant__ CUtensorMap x,
                      const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  EngineCopies feed{band_pipeline(product.plan), band_stage_bytes(product)};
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
    shrink_registers<40>();
    if (threadIdx.x == 0) feed.produce(product, x);
  } else {
    grow_registers<232>();
    BandWarp<Tokens, true>(product, program, warp - 4).run(feed);
  }
}

}  // namespace

void bands_sm90(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, threads, product.plan.shared_bytes};
  const CUtensorMap x = tile_map(product.x, depth_tile);
  if (product.plan.tile_tokens == 64) {
    return launch<bands_sm90_kernel<64>>(context, geometry, x, product, program);
  }
  launch<bands_sm90_kernel<128>>(context, geometry, x, product, program);
}

}  // namespace sievelet::cuda

// The band kernel before Hopper: every warp copies its share of each tile of x.
#include "cuda/common/launch.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_warp.cuh"

namespace sievelet::cuda {
namespace {

class SharedCopies {
 public:
  SIEVELET_DEVICE explicit SharedCopies(const Product& product)
      : product_(product), reading_(band_pipeline(product.plan)), filling_(reading_) {}

  SIEVELET_DEVICE void start() {
    enter_tile();
    for (int stage = 0; stage < product_.plan.stages - 1; ++stage) copy_next();
  }

  SIEVELET_DEVICE uint32_t acquire() {
    copy_next();
    reading_.wait_until_full();
    return address(reading_);
  }

  SIEVELET_DEVICE void release() {
    reading_.advance();
    __syncwarp();
    if (lane_index() == 0) reading_.previous_empty().arrive();
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint32_t address(const Pipeline& pipeline) const {
    return shared_address(shared_memory()) + pipeline.stage() * band_stage_bytes(product_);
  }

  SIEVELET_DEVICE void enter_tile() {
    const Activations& x = product_.x;
    const SparseTile tile(product_, index_);
    const Share share(product_.layout.depth_tiles(), tile.split, product_.plan.splits);
    const int size = is_byte(x.dtype) ? 1 : 2;
    depth_ = share.begin * depth_tile;
    end_depth_ = share.end * depth_tile;
    tokens_ = x.data + tile.matrix * x.matrix_bytes + int64_t{tile.token} * size;
    token_bytes_ = min(x.columns - tile.token, product_.plan.tile_tokens) * size;
  }

  /// Rows and tokens outside x keep stale bytes: no step names them, or no one stores them.
  SIEVELET_DEVICE void copy_next() {
    if (index_ >= product_.plan.tiles) return;
    filling_.wait_until_empty();
    const int chunk = threadIdx.x % 8;
    const int row = threadIdx.x / 8;
    uint32_t to = address(filling_) + swizzled(row, chunk);
#pragma unroll 1
    for (int along = chunk * 16; along < token_bytes_; along += 128, to += bands::half_bytes) {
      const uint8_t* from = tokens_ + (depth_ + row) * product_.x.row_bytes + along;
#pragma unroll
      for (int below = 0; below < depth_tile; below += band_threads / 8) {
        if (depth_ + row + below >= product_.x.rows) break;
        copy_async(to + below * 128, from + below * product_.x.row_bytes,
                   min(16, token_bytes_ - along));
      }
    }
    filling_.full().arrive_after_copies();
    filling_.advance();
    depth_ += depth_tile;
    if (depth_ < end_depth_) return;
    index_ += gridDim.x;
    enter_tile();
  }

  const Product& product_;
  Pipeline reading_;
  Pipeline filling_;
  int index_ = blockIdx.x;
  int depth_ = 0;
  int end_depth_ = 0;
  int token_bytes_ = 0;
  const uint8_t* tokens_ = nullptr;
};

template <int Tokens>
__global__ void __launch_bounds__(band_threads, 1)
    bands_sm80_kernel(const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  if (threadIdx.x == 0) band_pipeline(product.plan).initialize(band_threads, bands::per_block);
  clear_zero_rows(product);
  __syncthreads();
  SharedCopies feed(product);
  BandWarp<Tokens, false>(product, program, warp_index()).run(feed);
}

}  // namespace

void bands_sm80(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, band_threads, product.plan.shared_bytes};
  if (product.plan.tile_tokens == 64) {
    return launch<bands_sm80_kernel<64>>(context, geometry, product, program);
  }
  launch<bands_sm80_kernel<128>>(context, geometry, product, program);
}

}  // namespace sievelet::cuda

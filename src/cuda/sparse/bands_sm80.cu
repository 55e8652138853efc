// The band kernel before Hopper: every warp copies its share of each tile of x.
#include "cuda/common/launch.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_warp.cuh"

namespace sievelet::cuda {
namespace {

class SharedCopies {
 public:
  static constexpr bool hopper = false;

  SIEVELET_DEVICE SharedCopies(const Product& product, const Pipeline& pipeline)
      : product_(product), reading_(pipeline), filling_(pipeline) {}

  SIEVELET_DEVICE void start() {
    enter_tile();
    // With a stage to spare, a warp can refill without waiting for the slowest to finish its tile.
    const int ahead = product_.plan.stages - (product_.plan.stages > 3 ? 2 : 1);
    for (int stage = 0; stage < ahead; ++stage) copy_next();
  }

  SIEVELET_DEVICE uint32_t acquire() {
    copy_next();
    reading_.wait_until_full();
    return reading_.stage();
  }

  SIEVELET_DEVICE void release() {
    reading_.empty().arrive();
    reading_.advance();
  }

  /// No other block has a share of the sums.
  template <int Count>
  SIEVELET_DEVICE bool add_shares(uint32_t (&)[Count], int) const {
    return true;
  }

 private:
  SIEVELET_DEVICE void enter_tile() {
    const Activations& x = product_.x;
    const SparseTile tile(product_, index_);
    const Share share = tile.share_of(product_, product_.layout.depth_tiles());
    const int size = is_byte(x.dtype) ? 1 : 2;
    depth_ = share.begin * depth_tile;
    end_depth_ = share.end * depth_tile;
    const int along = threadIdx.x % 8 * 16;
    from_ = x.data + tile.matrix * x.matrix_bytes + int64_t{tile.token} * size + along +
            (depth_ + threadIdx.x / 8) * x.row_bytes;
    bytes_left_ = min(x.columns - tile.token, product_.plan.tile_tokens) * size - along;
  }

  /// Rows and tokens outside x keep stale bytes: no step names them, or no one stores them.
  SIEVELET_DEVICE void copy_next() {
    if (index_ >= product_.plan.tiles) return;
    filling_.wait_until_empty();
    const uint32_t to = filling_.stage() + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const int rows_left = product_.x.rows - depth_ - threadIdx.x / 8;
#pragma unroll
    for (int below = 0; below < depth_tile; below += band_threads / 8) {
      copy_async(to + below * 128, from_, below < rows_left && bytes_left_ > 0);
      copy_async(to + below * 128 + bands::half_bytes, from_ + 128,
                 below < rows_left && bytes_left_ > 128);
      from_ += band_threads / 8 * product_.x.row_bytes;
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
  int bytes_left_ = 0;
  const uint8_t* from_ = nullptr;
};

template <int Tokens, bool Short>
__global__ void __launch_bounds__(band_threads, 1)
    bands_sm80_kernel(const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  const uint32_t memory = shared_base();
  const Pipeline pipeline = band_pipeline(product, memory);
  if (threadIdx.x == 0) pipeline.initialize(band_threads, band_threads);
  clear_zero_rows(product);
  __syncthreads();
  SharedCopies feed(product, pipeline);
  BandWarp<Tokens, Short, SharedCopies>(product, program, feed, memory, warp_index()).run();
}

}  // namespace

void bands_sm80(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, band_threads, product.plan.shared_bytes};
  with_band_variant(product, program, [&]<int Tokens, bool Short>() {
    launch<bands_sm80_kernel<Tokens, Short>>(context, geometry, product, program);
  });
}

}  // namespace sievelet::cuda

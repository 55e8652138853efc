// The band kernel before Hopper. Every warp copies its share of each tile of x, and streams its own
// steps through a private ring. Warps keep their own pace, so any pattern works.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_tile.cuh"
#include "cuda/sparse/step_ring.cuh"

namespace sievelet::cuda {
namespace {

class SharedCopies {
 public:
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

 private:
  SIEVELET_DEVICE void enter_tile() {
    const Activations& x = product_.x;
    const SparseTile tile(product_, index_);
    const Share share = tile.share_of(product_, product_.layout.depth_tiles());
    const int size = element_bytes(product_);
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
      copy_async(to + below * 128 + bands::box_bytes, from_ + 128,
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

/// A tile, and what the weight's tables say of one band in it.
struct Work {
  SparseTile tile;
  int feature;
  const uint32_t* offsets;
  int depth_tiles;
  uint32_t begin;
  uint32_t end;
  uint32_t tile_end;  ///< of one of the first 32 tiles of K in each lane

  SIEVELET_DEVICE Work(const Product& product, int index, int band) : tile(product, index) {
    const int place = tile.across * bands::per_block + band;
    const Share share = tile.share_of(product, product.layout.depth_tiles());
    feature = band_feature(product, place);
    offsets = weight_array<uint32_t>(product, product.layout.bands().offsets) +
              int64_t{place} * product.layout.depth_tiles() + share.begin;
    depth_tiles = share.size();
    begin = offsets[0];
    end = offsets[depth_tiles];
    tile_end = offsets[min(lane_index() + 1, depth_tiles)];
  }
};

template <int Tokens, class Rows>
SIEVELET_DEVICE void multiply_tile(const Work& work, SharedCopies& feed, StepRing& ring,
                                   uint32_t (&acc)[Tokens], Rows rows) {
  const int lane = lane_index();
  const int to_rows = kept_in_register(bands::step_bytes + rows.first_slot() - 16 * lane);
  uint32_t step = work.begin;
  uint32_t tile_ends = work.tile_end;
  ring.wait<0>();
  rows.read(ring.current() + to_rows);
  for (int first = 0; first < work.depth_tiles; first += 32) {
    const uint32_t later_ends = work.offsets[min(first + 33 + lane, work.depth_tiles)];
#pragma unroll 1
    for (int k = 0; k < min(32, work.depth_tiles - first); ++k) {
      const uint32_t end = __shfl_sync(all_lanes, tile_ends, k);
      const uint32_t x = feed.acquire();
#pragma unroll 1
      for (; step < end; ++step) {
        const StepValues values{{read_words(ring.current()), read_words(ring.current() + 512)}};
        rows.multiply(acc, x, values, [&] {
          ring.wait<1>();
          ring.advance(rows.bytes);
          rows.read(ring.current() + to_rows);
        });
      }
      feed.release();
    }
    tile_ends = later_ends;
  }
}

template <int Tokens, bool Fused>
__global__ void __launch_bounds__(band_threads, 1)
    bands_sm80_kernel(const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  const Plan& plan = product.plan;
  const uint32_t memory = shared_base();
  const int stage_bytes = boxes_across(product) * bands::box_bytes;
  const Pipeline pipeline{memory, stage_bytes, plan.stages,
                          memory + plan.shared_bytes - barrier_bytes};
  if (threadIdx.x == 0) pipeline.initialize(band_threads, band_threads);
  clear_zero_rows(plan.stages, stage_bytes, boxes_across(product));
  __syncthreads();

  // A warp stages its accumulators in its ring, which leaves two stages in 99 KB.
  const int band = warp_index();
  const uint32_t own_memory = plan.stages * stage_bytes + band * bands::ring_bytes;
  const uint32_t staging = round_up(own_memory, 1024U);  // where the swizzle starts
  static_assert(bands::ring_bytes - 1024 >= least_staging_bytes);
  StepRing ring(memory + own_memory);
  SharedCopies feed(product, pipeline);
  Work next(product, blockIdx.x, band);
  ring.start(product, next.begin, next.end);
  wait_for_previous_kernel();
  feed.start();
  for (int index = blockIdx.x; index < plan.tiles;) {
    const Work work = next;
    // What the next tile starts from is asked for a whole tile early.
    const bool more = (index += gridDim.x) < plan.tiles;
    if (more) next = {product, index, band};
    const BandEpilogue<Tokens> epilogue{{product, program, work.tile, work.feature, staging}};
    epilogue.template ask_for_operands<Fused>(LaneStores{memory});
    const auto terms = epilogue.template terms<Fused>();
    uint32_t acc[Tokens] = {};
    with_step_rows<Tokens>(product, [&](auto rows) { multiply_tile(work, feed, ring, acc, rows); });
    __syncwarp();
    epilogue.template finish<Fused>(acc, terms, LaneStores{memory});
    __syncwarp();
    if (more) ring.start(product, next.begin, next.end);
  }
}

}  // namespace

void bands_sm80(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, band_threads, product.plan.shared_bytes};
  with_band_variant(product, program, [&]<int Tokens, bool Fused>() {
    launch<bands_sm80_kernel<Tokens, Fused>>(context, geometry, product, program);
  });
}

}  // namespace sievelet::cuda

// Convolution with `cp.async` and `mma.sync`: the dense kernel, with windows as its tokens. It
// takes any geometry, so Hopper falls back on it where the TMA cannot.
#include "cuda/gemm/sm80_kernel.cuh"
#include "cuda/images/kernels.hpp"

namespace sievelet::cuda {
namespace {

constexpr int tokens = 128;

/// Copies one K step of a tile's windows into a stage.
class WindowRows {
 public:
  SIEVELET_DEVICE WindowRows(const Product& product, const Convolution& conv, const DenseTile& tile)
      : conv_(conv),
        starts_(reinterpret_cast<Start*>(shared_memory() + product.plan.shared_bytes -
                                         window_table_bytes)) {
    static_assert(sm80::threads == tokens && sizeof(Start) * tokens == window_table_bytes);
    const auto [image, row, column] =
        conv.pixel_at(min(tile.token + int(threadIdx.x), conv.pixels() - 1));
    const uint32_t zero_point = parameter_at<int>(conv.zero_point, image) & 0xFF;
    starts_[threadIdx.x] = {image, conv.down.at(row), conv.across.at(column),
                            zero_point * 0x01010101};
    __syncthreads();
  }

  SIEVELET_DEVICE void load(uint32_t stage, int step) const {
    const int chunk = threadIdx.x % 8;
    const FilterOrder::Entry entry = conv_.order.entry_at(step * depth_tile + chunk * 16);
    // What is not loaded keeps stale bytes, which meet weights of zero.
    if (entry.row >= conv_.order.rows || entry.channel >= conv_.x.channels) return;
    const uint8_t* x = static_cast<uint8_t*>(conv_.x.data) + entry.channel;
#pragma unroll 4
    for (int row = threadIdx.x / 8; row < tokens; row += sm80::threads / 8) {
      const Start start = starts_[row];
      const int32_t down = start.row + entry.row * conv_.down.dilation;
      const int32_t along = start.column + entry.tap * conv_.across.dilation;
      const uint32_t to = stage + swizzled(row, chunk);
      if (conv_.down.holds(down) && conv_.across.holds(along)) {
        copy_async(to, x + conv_.x.offset(start.image, down, along));
      } else {
        const uint32_t words[4] = {start.padding, start.padding, start.padding, start.padding};
        write_words(to, words);
      }
    }
  }

 private:
  /// A window's first pixel, and four bytes of its image's zero point.
  struct alignas(16) Start {
    int32_t image;
    int32_t row;
    int32_t column;
    uint32_t padding;
  };

  const Convolution& conv_;
  Start* starts_;
};

template <bool Short>
__global__ void __launch_bounds__(sm80::threads, 2)
    conv_sm80_kernel(const __grid_constant__ Product product,
                     const __grid_constant__ Convolution conv,
                     const __grid_constant__ Program program) {
  constexpr int stages = blocks::sm80_stages(tokens);
  constexpr int stage_bytes = blocks::stage_bytes(tokens, sm80::tile_features);
  const uint32_t memory = shared_base();
  const int first_token = warp_index() / 2 * tokens / 2;
  const int half = warp_index() % 2;
  const int split = blockIdx.x % product.plan.splits;
  const DenseTile tile = DenseTile::at(blockIdx.x / product.plan.splits, product);
  const Share share(product.layout.depth_tiles(), split, product.plan.splits);

  wait_for_previous_kernel();
  const WindowRows windows(product, conv, tile);
  sm80::Loader<BlocksLayout, 0> weights(product, tile, share);  // of no tokens
  const auto load = [&](int step) {
    const uint32_t stage = memory + step % stages * stage_bytes;
    if (step < share.size()) windows.load(stage, share.begin + step);
    weights.load_next(stage + tokens * depth_tile);
  };
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) load(step);

  sm80::Sums<tokens / 32> sums = {};
  sm80::DenseWarp::with_type(product, [&](auto x_type) {
#pragma unroll 1
    for (int step = 0; step < share.size(); ++step) {
      wait_for_copies<stages - 2>();
      __syncthreads();
      load(step + stages - 1);
      const uint32_t stage = memory + step % stages * stage_bytes;
      sm80::DenseWarp::multiply<decltype(x_type)::value>(sums, stage + first_token * depth_tile,
                                                         stage + tokens * depth_tile, half);
    }
  });
  const int row = first_token + lane_index() / 4;
  if constexpr (Short) {
    sm80::run_fused(product, program, tile, row, half, split, sums);
  } else {
    sm80::interpret(program, tile, row, half, split, sums);
  }
}

}  // namespace

void conv_sm80(const Context& context, const Product& product, const Convolution& conv,
               const Program& program) {
  // Code for sm_80 cannot wait for the kernel before it, so on Hopper it must not start early.
  const Geometry geometry{.blocks = product.plan.blocks,
                          .threads = sm80::threads,
                          .shared_bytes = product.plan.shared_bytes,
                          .starts_early = false};
  if (has_dense_fused_epilogue(program)) {
    return launch<conv_sm80_kernel<true>>(context, geometry, product, conv, program);
  }
  launch<conv_sm80_kernel<false>>(context, geometry, product, conv, program);
}

}  // namespace sievelet::cuda

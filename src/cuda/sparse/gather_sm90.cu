// Strips of 64 or 128 rows on Hopper.
//
// A tile is one strip times up to 256 tokens. Four warps take turns to gather a step's rows of x
// from the L2, and two warpgroups multiply them as a dense tile. They share a strip of 128; strips
// of 64 they take in turn, so that one stores while the other multiplies.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {
namespace {

constexpr int gatherers = 4;
constexpr int threads = 3 * 128;

/// A stage is a run of swizzled rows for each 64 tokens, then the weights.
constexpr int run_bytes = gather::slots * 128;

/// A tile with its steps.
struct StripTile : SparseTile {
  uint32_t begin;
  int steps;

  SIEVELET_DEVICE StripTile(const Product& product, int index) : SparseTile(product, index) {
    const uint32_t* offsets = weight_array<uint32_t>(product, product.layout.offsets) + across;
    const Share share(offsets[1] - offsets[0], split, product.plan.splits);
    begin = offsets[0] + share.begin;
    steps = share.size();
  }
};

SIEVELET_DEVICE uint32_t stage_address(const Plan& plan, const Pipeline& pipeline) {
  return shared_address(shared_memory()) +
         pipeline.stage() * gather::stage_bytes(plan.tile_tokens, plan.tile_features);
}

SIEVELET_DEVICE bool takes_turns(const Plan& plan) {
  return plan.tile_features == gather::features;
}

SIEVELET_DEVICE Turns turns_of(const Plan& plan) {
  return {shared_address(shared_memory()) + plan.shared_bytes - Turns::bytes};
}

/// Walks every fourth step of a block's tiles. It knows each step's columns one turn early, since
/// the gather cannot start without them.
class StepCursor {
 public:
  SIEVELET_DEVICE StepCursor(const Product& product, int first) : product_(product) {
    advance(first);
  }

  [[nodiscard]] SIEVELET_DEVICE bool done() const { return index_ >= product_.plan.tiles; }

  SIEVELET_DEVICE void advance(int steps) {
    step += steps;
    while (step >= end_) {
      index_ += gridDim.x;
      if (done()) return;
      const StripTile tile(product_, index_);
      step += tile.begin - end_;
      end_ = tile.begin + tile.steps;
      token = tile.token;
      matrix = tile.matrix;
    }
    column =
        weight_array<int32_t>(product_, product_.layout.indices)[size_t{step} * 32 + lane_index()];
  }

  uint32_t step = 0;
  int token = 0;
  int matrix = 0;
  int column = 0;  ///< the one in this lane's slot

 private:
  const Product& product_;
  int index_ = int(blockIdx.x) - int(gridDim.x);
  uint32_t end_ = 0;
};

template <int Tokens>
SIEVELET_DEVICE void gather_steps(const Product& product, Pipeline pipeline, int warp) {
  constexpr int chunks = Tokens / piece;
  const Activations& x = product.x;
  const int chunk = lane_index() % chunks;
  const int first_slot = lane_index() / chunks;
  const int weight_bytes = product.plan.tile_features / gather::features * gather::step_bytes;
  StepCursor cursor(product, warp);
  pipeline.advance(warp);
  wait_for_previous_kernel();
  for (; !cursor.done(); pipeline.advance(gatherers)) {
    const int column = cursor.column;
    const int token = cursor.token + chunk * piece;
    const int bytes = max(0, min(piece, x.columns - token)) * 2;
    const uint8_t* from = x.data + cursor.matrix * x.matrix_bytes + (bytes > 0 ? token : 0) * 2LL;
    const uint8_t* weights =
        product.weights + product.layout.values + size_t{cursor.step} * weight_bytes;
    cursor.advance(gatherers);

    pipeline.wait_until_empty();
    const uint32_t stage = stage_address(product.plan, pipeline);
    if (lane_index() == 0) {
      expect_bytes(pipeline.full(), weight_bytes);
      load_bytes(stage + Tokens / 64 * run_bytes, weights, weight_bytes, pipeline.full());
    }
#pragma unroll
    for (int slot = 0; slot < gather::slots; slot += 32 / chunks) {
      const int row = __shfl_sync(all_lanes, column, slot + first_slot);
      copy_async(stage + chunk / 8 * run_bytes + swizzled(slot + first_slot, chunk),
                 from + uint32_t(max(row, 0)) * uint64_t(x.row_bytes), row < 0 ? 0 : bytes);
    }
    pipeline.full().arrive_after_copies();
  }
  commit_copies();
  wait_for_copies<0>();
}

template <DType X, int Tokens>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[128], const Plan& plan, Pipeline& pipeline,
                                    int steps, int half) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    fence_async_proxy();
    const uint32_t stage = stage_address(plan, pipeline);
    const uint64_t x = matrix_descriptor(stage, run_bytes, 1024, true);
    const uint64_t w = matrix_descriptor(
        stage + Tokens / 64 * run_bytes + half * gather::step_bytes, 128, 256, false);
    begin_products();
    wgmma<X, Tokens>(sums, w, x, 1);
    wgmma<X, Tokens>(sums, w + (gather::step_bytes / 2 >> 4), x + (run_bytes / 2 >> 4), 1);
    commit_products();
    wait_for_products<1>();
    if (step > 0 && lane_index() == 0) pipeline.previous_empty().arrive();
  }
  wait_for_products<0>();
  if (steps > 0 && lane_index() == 0) pipeline.previous_empty().arrive();
  settle(sums);
}

/// Calls `body` with a tile's 64, 128 or 256 tokens as a compile-time constant.
template <class Body>
SIEVELET_DEVICE void with_tokens(const Plan& plan, Body body) {
  with_constant<3>(plan.tile_tokens / 128, [&](auto doublings) {
    body(std::integral_constant<int, 64 << decltype(doublings)::value>());
  });
}

SIEVELET_DEVICE void consume(const Product& product, const Program& program, Pipeline pipeline,
                             int warp) {
  const Plan& plan = product.plan;
  const WarpStaging staging(
      shared_memory() + plan.stages * gather::stage_bytes(plan.tile_tokens, plan.tile_features) +
      warp * warp_staging_bytes);
  const bool in_turn = takes_turns(plan);
  const int half = in_turn ? 0 : warp / 4;
  wait_for_previous_kernel();
  for (int turn = in_turn ? warp / 4 : 0;; turn += in_turn ? 2 : 1) {
    const int index = blockIdx.x + turn * gridDim.x;
    if (index >= plan.tiles) break;
    const StripTile tile(product, index);
    const int feature = weight_array<int32_t>(product, product.layout.order)[tile.across] +
                        half * gather::features + warp % 4 * 16;
    if (program.reads_arrays) {
      prefetch_operands(program, tile.patch(product, feature, 16, 0, plan.tile_tokens));
    }
    if (in_turn && turn > 0) {
      pipeline.skip(StripTile(product, index - gridDim.x).steps);
      turns_of(plan).wait_for(turn);
    }
    uint32_t sums[128] = {};
    settle(sums);
    with_dtype<DType::float16, DType::bfloat16>(product.x.dtype, [&](auto x_type) {
      with_tokens(plan, [&](auto tokens) {
        multiply_steps<decltype(x_type)::value, decltype(tokens)::value>(sums, plan, pipeline,
                                                                         tile.steps, half);
      });
    });
    if (in_turn) turns_of(plan).pass_on(turn);
#pragma unroll 1
    for (int chunk = 0; chunk < plan.tile_tokens / 64; ++chunk) {
      if (tile.token + chunk * 64 >= product.x.columns) break;
      with_constant<8>(2 * chunk + product.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; i += 2) {
          const int within = lane_index() / 4 + i / 2 % 2 * 8;
          const int token = lane_index() % 4 * 2 + i / 4 * 8;
          const float2 pair = {distinct_copy<at>(sums[at / 2 * 32 + i]),
                               distinct_copy<at>(sums[at / 2 * 32 + i + 1])};
          if constexpr (at % 2 == 0) {
            reinterpret_cast<float2&>(staging.at<64>(within, token)) = pair;
          } else {
            staging.at<16>(token, within) = pair.x;
            staging.at<16>(token + 1, within) = pair.y;
          }
        }
      });
      staging.finish_patch(program, tile.patch(product, feature, 16, chunk * 64, 64), tile.split);
    }
  }
}

__global__ void __launch_bounds__(threads, 1)
    gather_kernel(const __grid_constant__ Product product,
                  const __grid_constant__ Program program) {
  const Plan& plan = product.plan;
  const Pipeline pipeline(shared_address(shared_memory()) + plan.shared_bytes - barrier_bytes,
                          plan.stages);
  if (threadIdx.x == 0) {
    pipeline.initialize(32 + 1, takes_turns(plan) ? 4 : 8);
    turns_of(plan).initialize(4);
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < gatherers) {
    shrink_registers<40>();
    with_tokens(
        plan, [&](auto tokens) { gather_steps<decltype(tokens)::value>(product, pipeline, warp); });
  } else {
    grow_registers<232>();
    consume(product, program, pipeline, warp - gatherers);
  }
}

}  // namespace

void gather_sm90(const Context& context, const Product& product, const Program& program) {
  launch<gather_kernel>(context, {product.plan.blocks, threads, product.plan.shared_bytes}, product,
                        program);
}

}  // namespace sievelet::cuda

// Strips of 64 or 128 rows on Hopper.
//
// A tile is one strip times up to 256 tokens. Four warps take turns to gather a step's rows of x
// from the L2, and two warpgroups multiply them as a dense tile. They share a strip of 128; strips
// of 64 they take in turn, so that one stores while the other multiplies.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/cluster_sums.cuh"
#include "cuda/sparse/engine_stores.cuh"
#include "cuda/sparse/sparse_shortcut.cuh"
#include "cuda/sparse/strip_tiles.cuh"

namespace sievelet::cuda {
namespace {

constexpr int gatherers = 4;
constexpr int consumers = 2 * 128;
constexpr int threads = 128 + consumers;

/// A stage is a run of swizzled rows for each 64 tokens, then the weights.
constexpr int run_bytes = gather::slots * 128;

struct Block {
  const Product& product;
  const Program& program;
  const Plan& plan = product.plan;
  uint32_t memory = shared_base();
  int stage_bytes = gather::stage_bytes(plan.tile_tokens, plan.tile_features);
  Pipeline pipeline{memory, stage_bytes, plan.stages, memory + plan.shared_bytes - barrier_bytes};
  Turns turns{memory + plan.shared_bytes - Turns::bytes};

  [[nodiscard]] SIEVELET_DEVICE bool takes_turns() const {
    return plan.tile_features == gather::features;
  }

  /// Counted from the start of shared memory.
  [[nodiscard]] SIEVELET_DEVICE uint32_t staging(int warp) const {
    return plan.stages * stage_bytes + warp * plan.staging_bytes;
  }
};

/// Walks every fourth step of a block's tiles. It knows each step's columns one turn early, since
/// the gather cannot start without them.
class StepCursor {
 public:
  SIEVELET_DEVICE StepCursor(const Product& product, int first)
      : product_(product), tiles_(product) {
    advance(first);
  }

  SIEVELET_DEVICE void advance(int steps) {
    step += steps;
    while (step >= end_) {
      done = !tiles_.advance();
      if (done) return;
      const uint32_t begin = tiles_.first_step();
      step += begin - end_;
      end_ = begin + tiles_.steps();
    }
    column = weight_array<int32_t>(
        product_, product_.layout.gather().indices)[size_t{step} * 32 + lane_index()];
  }

  [[nodiscard]] SIEVELET_DEVICE SparseTile tile() const { return tiles_.tile(); }

  bool done = false;
  uint32_t step = 0;
  int column = 0;  ///< the one in this lane's slot

 private:
  const Product& product_;
  StripTiles tiles_;
  uint32_t end_ = 0;
};

/// A step's columns must arrive before its gather can start. So where a weight is small, each
/// thread that multiplies begins by asking the L2 for one line of it.
SIEVELET_DEVICE void warm_weights(const Product& product, int thread) {
  const size_t line_bytes = 64;
  const size_t at = (size_t{blockIdx.x} * consumers + thread) * line_bytes;
  const size_t bytes = product.layout.bytes;
  if (at < bytes && bytes <= size_t{gridDim.x} * consumers * line_bytes)
    prefetch_sector(product.weights + at);
}

template <int Tokens>
SIEVELET_DEVICE void gather_steps(const Product& product, Pipeline pipeline, int warp) {
  constexpr int chunks = Tokens / piece;
  const Activations& x = product.x;
  const int chunk = lane_index() % chunks;
  const int first_slot = lane_index() / chunks;
  const int weight_bytes = product.plan.tile_features / gather::features * gather::step_bytes;
  StepCursor cursor(product, warp);
  const auto row_chunks = static_cast<uint32_t>(x.row_bytes / 16);
  const uint32_t place = kept_in_register(chunk / 8 * run_bytes + swizzled(first_slot, chunk));
  pipeline.skip(warp);
  wait_for_previous_kernel();
  while (!cursor.done) {
    const SparseTile tile = cursor.tile();
    // In units of 16 bytes, plus one, so that an empty slot is zero.
    const uint32_t start = cursor.column < 0 ? 0 : cursor.column * row_chunks + 1;
    // Pieces past the last token are never stored, so any will do for them.
    const int token = tile.token + chunk * piece;
    const uint4* from = reinterpret_cast<const uint4*>(x.data + tile.matrix * x.matrix_bytes) +
                        (token < x.columns ? token / piece : 0) - 1;
    const uint8_t* weights =
        product.weights + product.layout.values + size_t{cursor.step} * weight_bytes;
    cursor.advance(gatherers);

    pipeline.wait_until_empty();
    if (lane_index() == 0) {
      expect_bytes(pipeline.full(), weight_bytes);
      load_bytes(pipeline.stage() + Tokens / 64 * run_bytes, weights, weight_bytes,
                 pipeline.full());
    }
    const uint32_t to = pipeline.stage() + place;
#pragma unroll
    for (int slot = 0; slot < gather::slots; slot += 32 / chunks) {
      const uint32_t row = __shfl_sync(all_lanes, start, slot + first_slot);
      copy_or_clear_async((to ^ slot % 8 * 16) + slot * 128, from + row, row == 0);
    }
    pipeline.full().arrive_after_copies();
#pragma unroll
    for (int i = 0; i < gatherers; ++i) pipeline.advance();
  }
  commit_copies();
  wait_for_copies<0>();
}

template <DType X, int Tokens>
SIEVELET_DEVICE void multiply_steps(uint32_t (&sums)[128], Pipeline& pipeline, int steps,
                                    int half) {
  const bool releases = kept_in_register(lane_index()) == 0;
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    const uint64_t x = matrix_descriptor(pipeline.stage(), run_bytes, 1024, true);
    const uint64_t w = matrix_descriptor(
        pipeline.stage() + Tokens / 64 * run_bytes + half * gather::step_bytes, 128, 256, false);
    pipeline.wait_until_full();
    fence_async_proxy();
    begin_products();
    wgmma<X, Tokens>(sums, w, x, 1);
    wgmma<X, Tokens>(sums, w + (gather::step_bytes / 2 >> 4), x + (run_bytes / 2 >> 4), 1);
    commit_products();
    wait_for_products<1>();
    if (step > 0 && releases) previous.arrive();
    previous = pipeline.empty();
  }
  wait_for_products<0>();
  if (steps > 0 && releases) previous.arrive();
  settle(sums);
}

/// Calls `body` with a tile's 64, 128 or 256 tokens as a compile-time constant.
template <class Body>
SIEVELET_DEVICE void with_tokens(const Plan& plan, Body body) {
  with_constant<3>(plan.tile_tokens / 128, [&](auto doublings) {
    body(std::integral_constant<int, 64 << decltype(doublings)::value>());
  });
}

// A warp has 16 features. Its sum i is of feature i / 2 % 2 * 8 onwards, and token i / 4 * 8
// onwards.

SIEVELET_DEVICE void interpret(const Block& block, const SparseTile& tile, int feature, int warp,
                               const uint32_t (&sums)[128]) {
  const Product& product = block.product;
  const WarpStaging staging(shared_memory() + block.staging(warp));
#pragma unroll 1
  for (int chunk = 0; chunk < block.plan.tile_tokens / 64; ++chunk) {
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
    staging.finish_patch(block.program, tile.patch(product, feature, 16, chunk * 64, 64), 0);
  }
}

template <bool Stores, bool ByToken>
SIEVELET_DEVICE void move_pairs(uint32_t (&pairs)[16], uint32_t memory, int patch) {
  const StagedPatch<ByToken ? 16 : patch_tokens> rows{memory};
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    move_matrices<Stores, ByToken>(
        pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], [&](int matrix, int row) {
          return ByToken ? rows.at(matrix / 2 * 8 + row, matrix % 2, patch * patch_tokens + 4 * i)
                         : rows.at(matrix % 2 * 8 + row, i / 2 + matrix / 2, patch * 16);
        });
  }
}

SIEVELET_DEVICE void take_shortcut(const WarpPatches<16>& patches, const uint32_t (&sums)[128],
                                   const WarpTerms& terms, const EngineStores& outlet) {
  const auto add_biases = [&]<int Count>(int, float(&values)[Count]) {
    const float biases[2] = {terms.bias(lane_index() / 4), terms.bias(lane_index() / 4 + 8)};
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] += biases[i / 2 % 2];
  };
  patches.take_shortcut(sums, outlet, add_biases, [&](auto body) {
    with_constant<2>(patches.product.features_are_columns, [&](auto by_token) {
      body(pair_order<1>([](auto stores, uint32_t(&pairs)[16], uint32_t memory, int patch) {
        move_pairs<decltype(stores)::value, decltype(by_token)::value>(pairs, memory, patch);
      }));
    });
  });
}

template <bool Short>
SIEVELET_DEVICE void consume(Block block, const CUtensorMap& result, int warp) {
  const Product& product = block.product;
  const Plan& plan = block.plan;
  const bool in_turn = block.takes_turns();
  const int half = in_turn ? 0 : warp / 4;
  for (StripTiles tiles(product); tiles.advance();) {
    const int turn = tiles.turn();
    const int steps = tiles.steps();
    if (in_turn && turn % 2 != warp / 4) {
      block.pipeline.skip(steps);
      continue;
    }
    const SparseTile tile = tiles.tile();
    const int feature = tiles.feature() + half * gather::features + warp % 4 * 16;
    if (turn < 2) wait_for_previous_kernel();
    const WarpTerms terms = Short ? WarpTerms(product, block.program, tile, feature) : WarpTerms();
    const WarpPatches<16> patches{product, block.program, tile, feature, block.staging(warp)};
    const EngineStores outlet{block.memory, result};
    patches.ask_for_operands<Short>(outlet);
    uint32_t sums[128] = {};
    settle(sums);
    if (in_turn && turn > 0) block.turns.wait_for(turn);
    with_dtype<DType::float16, DType::bfloat16>(product.x.dtype, [&](auto x_type) {
      with_tokens(plan, [&](auto tokens) {
        multiply_steps<decltype(x_type)::value, decltype(tokens)::value>(sums, block.pipeline,
                                                                         steps, half);
      });
    });
    if (in_turn) block.turns.pass_on(turn);
    if (plan.cluster > 1 &&
        !add_across_cluster(sums, plan.tile_tokens / 2, false, block.memory, plan, warp)) {
      break;
    }
    if constexpr (Short) {
      take_shortcut(patches, sums, terms, outlet);
    } else {
      interpret(block, tile, feature, warp, sums);
    }
  }
  if constexpr (Short) EngineStores::drain();
}

template <bool Short>
__global__ void __launch_bounds__(threads, 1)
    gather_kernel(const __grid_constant__ CUtensorMap result,
                  const __grid_constant__ Product product,
                  const __grid_constant__ Program program) {
  const Block block{product, program};
  if (threadIdx.x >= 128) warm_weights(product, threadIdx.x - 128);
  if (threadIdx.x == 0) {
    if (Short && !program.shortcut.quantizes) prefetch_map(result);
    block.pipeline.initialize(32 + 1, block.takes_turns() ? 4 : 8);
    block.turns.initialize(4);
    Mailboxes(block.memory + product.plan.shared_bytes - barrier_bytes).initialize();
    publish_barriers();
  }
  __syncthreads();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < gatherers) {
    shrink_registers<Short ? 88 : 40>();
    with_tokens(block.plan, [&](auto tokens) {
      gather_steps<decltype(tokens)::value>(product, block.pipeline, warp);
    });
  } else {
    grow_registers<Short ? 208 : 232>();
    consume<Short>(block, result, warp - gatherers);
  }
}

}  // namespace

void gather_sm90(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const Geometry geometry{.blocks = plan.blocks,
                          .threads = threads,
                          .shared_bytes = plan.shared_bytes,
                          .cluster = plan.cluster,
                          .starts_early = plan.starts_early};
  if (has_sparse_shortcut(product, program)) {
    return launch<gather_kernel<true>>(context, geometry, result_map(product, program, 16), product,
                                       program);
  }
  launch<gather_kernel<false>>(context, geometry, CUtensorMap(), product, program);
}

}  // namespace sievelet::cuda

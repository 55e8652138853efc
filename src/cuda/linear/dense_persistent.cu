// The dense int8 product on Hopper, for shapes with many tiles.
//
// One warp feeds two warpgroups, each of which makes 128 tokens by 128 features at a time. Tiles of
// 128 tokens they take in turn: while one runs its epilogue, the other has the tensor cores. Tiles
// of 256 they share, which asks a third less of the L2. Two more warps ready what each epilogue
// will read. In a cluster of two, the blocks work on neighbouring features, and each loads half of
// their tokens for both.
#include "cuda/common/hopper.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/common/program_argument.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/linear/dense_shortcut.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 3 * 128;
constexpr int tile_size = 128;
constexpr int weight_bytes = 2 * blocks::bytes;  // a stage is the weights, then the tokens
constexpr int run_bytes = 8 * depth_tile;
constexpr int term_stages = blocks::persistent_term_stages;
constexpr int terms_start = blocks::persistent_bytes;
constexpr int barriers_start = terms_start + term_stages * blocks::terms_bytes;

struct Block {
  const Product& product;
  const Program& program;
  uint32_t memory = shared_base();
  int stage_bytes = blocks::stage_bytes(product.plan.tile_tokens, tile_size);
  /// Its stages are counted from the start of shared memory.
  Pipeline terms{terms_start, blocks::terms_bytes, term_stages, memory + barriers_start};
  Turns turns{memory + barriers_start + 16 * term_stages};
  Pipeline pipeline{memory, stage_bytes, product.plan.stages, turns.address + Turns::bytes};

  [[nodiscard]] SIEVELET_DEVICE int tiles() const { return static_cast<int>(product.plan.tiles); }
  [[nodiscard]] SIEVELET_DEVICE bool takes_turns() const {
    return product.plan.tile_tokens == tile_size;
  }

  /// The warpgroups have alternate turns: a tile each, or half of one.
  [[nodiscard]] SIEVELET_DEVICE int index_of(int turn) const {
    return blockIdx.x + (takes_turns() ? turn : turn / 2) * gridDim.x;
  }
  [[nodiscard]] SIEVELET_DEVICE int first_token(int turn) const {
    return takes_turns() ? 0 : turn % 2 * tile_size;
  }
  [[nodiscard]] SIEVELET_DEVICE DenseTile part_of(int turn) const {
    DenseTile tile(product, index_of(turn));
    tile.token += first_token(turn);
    return tile;
  }

  /// Rows of a residual to ask the L2 for with each stage. None where the warpgroups take turns,
  /// which hides its loads, or where so many requests would hold up the copy engine.
  [[nodiscard]] SIEVELET_DEVICE int residual_rows() const {
    constexpr int most = 12;
    const int stages = product.layout.depth_tiles() - 2;
    return takes_turns() || stages * most < 2 * tile_size ? 0 : ceil_div(2 * tile_size, stages);
  }

  [[nodiscard]] SIEVELET_DEVICE TileTerms& tile_terms() const {
    return *reinterpret_cast<TileTerms*>(shared_memory() + terms.stage());
  }
};

/// Asks the L2 for a tile's residual, a few rows with each stage. Asked for at once, by every block
/// at the same moment, it would hold up the stages.
class ResidualPrefetch {
 public:
  SIEVELET_DEVICE ResidualPrefetch(const Program& program, const DenseTile& tile)
      : pitch_(int(program.sources[0].row_stride) * 2),
        bytes_(min(tile.columns, program.columns - tile.column) * 2),
        rows_left_(program.shortcut.adds_residual && bytes_ > 0 ? tile.rows(program) : 0),
        row_(static_cast<const char*>(program.sources[0].data) + int64_t{tile.token} * pitch_ +
             int64_t{tile.column} * 2) {}

  SIEVELET_DEVICE void ask_for(int rows) {
#pragma unroll 1
    for (rows = min(rows, rows_left_); rows > 0; --rows, --rows_left_, row_ += pitch_) {
      prefetch_range(row_, bytes_);
    }
  }

 private:
  int pitch_;
  int bytes_;
  int rows_left_;
  const char* row_;
};

template <bool Short>
SIEVELET_DEVICE void produce(Block block, const CUtensorMap& x) {
  const Product& product = block.product;
  Pipeline& pipeline = block.pipeline;
  const int depth_tiles = product.layout.depth_tiles();
  DenseTile tile(product, blockIdx.x);
  const int tokens_before = blockIdx.x % product.plan.cluster * product.plan.tile_tokens / 2;
  const int rows_with_stage = block.residual_rows();
  wait_for_previous_kernel();
  for (int index = blockIdx.x; index < block.tiles();
       tile = {product, uint32_t(index += gridDim.x)}) {
    const uint8_t* weights[2] = {tile.weights(product, 0), tile.weights(product, 1)};
    ResidualPrefetch residual(block.program, tile);
#pragma unroll 1
    for (int k = 0; k < depth_tiles; ++k, pipeline.advance()) {
      pipeline.wait_until_empty();
      expect_bytes(pipeline.full(), block.stage_bytes);
      const uint32_t tokens = pipeline.stage() + weight_bytes + tokens_before * depth_tile;
      if (product.plan.cluster == 1) {
        load_box(tokens, x, k * depth_tile, tile.token, 0, pipeline.full());
      } else {
        load_box_for_pair(tokens, x, k * depth_tile, tile.token + tokens_before, pipeline.full());
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_bytes(pipeline.stage() + half * blocks::bytes,
                   weights[half] + int64_t{k} * blocks::bytes, blocks::bytes, pipeline.full());
      }
      if constexpr (Short) residual.ask_for(rows_with_stage);
    }
  }
  // The other block of a pair signals our barriers until it has read every stage.
  for (int stage = 0; stage < product.plan.stages; ++stage, pipeline.advance())
    pipeline.wait_until_empty();
}

/// Stays a few tiles ahead of the epilogues.
template <bool Short>
SIEVELET_DEVICE void prepare_epilogues(Block block) {
  wait_for_previous_kernel();
  for (int turn = 0; block.index_of(turn) < block.tiles(); ++turn, block.terms.advance()) {
    const DenseTile tile = block.part_of(turn);
    block.terms.wait_until_empty();
    if constexpr (Short) {
#pragma unroll 1
      for (int i = threadIdx.x % 64; i < tile_size; i += 64) {
        block.tile_terms().stage(block.program, tile, i);
      }
    } else {
      const int row = tile.token + threadIdx.x / 32 % 2 * 64;
      prefetch_operands(block.program, {row, 64, tile.column, tile.columns});
    }
    block.terms.full().arrive();
  }
}

/// Calls `fetch` once the last products have started, since its loads hold up the warp.
template <DType X, class Fetch>
SIEVELET_DEVICE void multiply_tile(Block& block, uint32_t (&sums)[2][64], int turn, Fetch fetch) {
  Pipeline& pipeline = block.pipeline;
  const bool releases = lane_index() < block.product.plan.cluster;
  const int depth_tiles = block.product.layout.depth_tiles();
  const int tokens = weight_bytes + block.first_token(turn) * depth_tile;
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int k = 0; k < depth_tiles; ++k, pipeline.advance()) {
    pipeline.wait_until_full();
    // The two products take alternate runs of 8 tokens, which leaves a thread's rows 8 apart.
    const uint64_t x = matrix_descriptor(pipeline.stage() + tokens, 16, 2 * run_bytes, true);
    const uint64_t w = swizzled_rows(pipeline.stage());
    begin_products();
#pragma unroll
    for (int depth = 0; depth < depth_tile; depth += 32) {
      const int adds = depth > 0 || k > 0;
      wgmma<X, tile_size>(sums[0], x + (depth >> 4), w + (depth >> 4), adds);
      wgmma<X, tile_size>(sums[1], x + ((run_bytes + depth) >> 4), w + (depth >> 4), adds);
    }
    commit_products();
    wait_for_products<1>();
    if (k > 0 && releases) arrive_in_block(lane_index(), previous);
    previous = pipeline.empty();
  }
  if (block.takes_turns()) block.turns.pass_on(turn);
  fetch();
  wait_for_products<0>();
  if (releases) arrive_in_block(lane_index(), previous);
  settle(sums[0]);
  settle(sums[1]);
}

/// Value `i` of a thread's four rows of a chunk.
SIEVELET_DEVICE uint32_t sum_at(const uint32_t (&sums)[2][64], int chunk, int i) {
  return sums[i / 8 % 2][16 * chunk + sum_index(i / 16 * 8 + i % 8)];
}

SIEVELET_DEVICE void interpret(const Program& program, const DenseTile& tile, int row,
                               const uint32_t (&sums)[2][64]) {
#pragma unroll 1
  for (int chunk = 0; chunk < tile.chunks(); ++chunk) {
    const Place place{tile.token + row, 8, program.rows, tile.column_of(chunk)};
    finish<4, true>(program, place, [&](int pass, float(&values)[4 * piece]) {
      with_constant<4>(DenseTile::chunk_for(pass, chunk), [&](auto at) {
#pragma unroll
        for (int i = 0; i < 4 * piece; ++i) {
          values[i] = distinct_copy<decltype(at)::value>(sum_at(sums, at, i));
        }
      });
    });
  }
}

/// Half of a thread's sums: a chunk of each block of weights.
using HalfShortcut = DenseShortcut<4, 2>;

SIEVELET_DEVICE HalfShortcut shortcut_for(const Program& program, const DenseTile& tile, int row,
                                          int half) {
  return {program, tile, row, half * chunk_features + lane_index() % 4 * piece};
}

/// The halves go through the same instructions. Twice as many would outgrow the instruction cache,
/// and fetching them takes longer than running them.
SIEVELET_DEVICE void take_shortcut(const Block& block, const DenseTile& tile, int row,
                                   const uint32_t (&sums)[2][64],
                                   HalfShortcut::Residual (&residuals)[2]) {
  const auto take = [&](int half, HalfShortcut::Values& values) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      values[i / 32][i % 32] = __uint_as_float(sum_at(sums, i / 32 * 2 + half, i % 32));
    }
  };
  HalfShortcut::Values values;
  take(0, values);
#pragma unroll 1
  for (int half = 0;; ++half) {
    pin(row);
    shortcut_for(block.program, tile, row, half).finish(values, block.tile_terms(), residuals[0]);
    if (half == 1) break;
    take(1, values);
    residuals[0] = residuals[1];
  }
}

template <bool Short>
SIEVELET_DEVICE void consume(Block block, int warpgroup) {
  const int row = threadIdx.x % 128 / 32 * 32 + lane_index() / 4;
  block.terms.skip(warpgroup);
  wait_for_previous_kernel();
  for (int turn = warpgroup; block.index_of(turn) < block.tiles(); turn += 2, block.terms.skip(2)) {
    const DenseTile tile = block.part_of(turn);
    HalfShortcut::Residual residuals[2];
    const auto fetch = [&](int begin, int end) {
      if constexpr (Short) {
        shortcut_for(block.program, tile, row, 0).fetch(residuals[0], begin, end);
        shortcut_for(block.program, tile, row, 1).fetch(residuals[1], begin, end);
      }
    };
    // Where a residual comes from memory, asking for all of it at once would stall the warp.
    const bool fetches_early = block.residual_rows() == 0;
    if (fetches_early) fetch(0, 1);
    uint32_t sums[2][64] = {};
    settle(sums[0]);
    settle(sums[1]);
    if (turn > 0 && block.takes_turns()) {
      block.pipeline.skip(block.product.layout.depth_tiles());
      block.turns.wait_for(turn);
    }
    with_dtype<DType::int8, DType::uint8>(block.product.x.dtype, [&](auto x_type) {
      multiply_tile<decltype(x_type)::value>(block, sums, turn, [&] {
        if (!fetches_early) fetch(0, 1);
        fetch(1, 2);
      });
    });

    block.terms.wait_until_full();
    if constexpr (Short) {
      take_shortcut(block, tile, row, sums, residuals);
    } else {
      interpret(block.program, tile, row, sums);
    }
    block.terms.empty().arrive();
  }
}

template <bool Short>
__global__ void __launch_bounds__(threads, 1)
    dense_persistent_kernel(const __grid_constant__ CUtensorMap x,
                            const __grid_constant__ Product product,
                            const __grid_constant__ ProgramArgument<Short> program) {
  const Block block{product, *program};
  if (threadIdx.x == 0) {
    prefetch_map(x);
    block.pipeline.initialize(1, product.plan.tile_tokens / 32 * product.plan.cluster);
    block.terms.initialize(64, 128);
    block.turns.initialize(4);
    publish_barriers();
  }
  __syncthreads();
  if (product.plan.cluster > 1) meet_cluster();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && is_elected()) produce<Short>(block, x);
    if (warp >= 2) prepare_epilogues<Short>(block);
  } else {
    grow_registers<232>();
    consume<Short>(block, warp / 4 - 1);
  }
}

}  // namespace

void dense_persistent(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const Geometry geometry{plan.blocks, threads, plan.shared_bytes, plan.cluster};
  const CUtensorMap x = tile_map(product.x, plan.tile_tokens / plan.cluster);
  if (has_dense_shortcut(program)) {
    return launch<dense_persistent_kernel<true>>(context, geometry, x, product,
                                                 ProgramArgument<true>(program));
  }
  launch<dense_persistent_kernel<false>>(context, geometry, x, product,
                                         ProgramArgument<false>(program));
}

}  // namespace sievelet::cuda

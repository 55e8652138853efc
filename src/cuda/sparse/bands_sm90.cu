// The band kernel on Hopper. The TMA fills each stage with boxes of x, and with the steps
// that eight bands take in them. Steps that do not fit come in further stages, so any pattern
// works.
//
// It shares split-K and the epilogue with the kernels on gemm/sm90_kernel.cuh, but not their
// consumer loop. `wgmma` gives four warps one weight tile, and so needs strips of 64: at 32 it
// measured 8% slower than `mma`, and at 16 37%. Here each warp keeps its own pace through steps of
// its own.
#include "cuda/common/launch.hpp"
#include "cuda/gemm/split_k.cuh"
#include "cuda/kernels.hpp"
#include "cuda/sparse/band_tile.cuh"
#include "cuda/sparse/box_transposer.cuh"
#include "cuda/sparse/tma_stores.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 128 + band_threads;

struct Block {
  const Product& product;
  const Plan& plan = product.plan;
  uint32_t memory = shared_base();
  int boxes = boxes_across(product) * plan.stage_depth;
  int row_bytes = bands::row_bytes(product.x.dtype, product.layout.type.vector);
  int stage_bytes = bands::stage_bytes(boxes, plan.stage_steps, row_bytes);
  Pipeline pipeline{memory, stage_bytes, plan.stages, memory + plan.shared_bytes - barrier_bytes};

  // Counted from the start of a stage.
  int values = boxes * bands::box_bytes;
  int rows = values + plan.stage_steps * bands::step_bytes;
  int offsets = rows + plan.stage_steps * row_bytes;
};

/// A stretch of one of a block's tiles along K, short enough for each lane to know where the steps
/// of one of its tiles of K start. It is made a whole stretch early, so nothing waits for that.
struct Stretch {
  static constexpr int longest = 30;
  int index;
  SparseTile tile;
  int k;
  int end;
  int end_of_share;
  uint32_t first_step = 0;  ///< of tile `k + lane`

  SIEVELET_DEVICE Stretch(const Product& product, int index, int from = 0)
      : index(index), tile(product, index) {
    const Share share = tile.share_of(product, product.layout.depth_tiles());
    k = max(share.begin, from);
    end_of_share = share.end;
    end = min(k + longest, share.end);
    first_step = *offsets(product, min(k + lane_index(), end));
  }

  [[nodiscard]] SIEVELET_DEVICE Stretch next(const Product& product) const {
    const bool goes_on = end < end_of_share;
    return {product, goes_on ? index : index + int(gridDim.x), goes_on ? end : 0};
  }

  [[nodiscard]] SIEVELET_DEVICE const uint32_t* offsets(const Product& product, int at) const {
    const int64_t tiles = int64_t{tile.across} * product.layout.depth_tiles() + at;
    return weight_array<uint32_t>(product, product.layout.bands().offsets) +
           tiles * bands::per_block;
  }
};

/// Fills a stage with `tiles` tiles of K from `k` on, and `steps` steps from `step` on.
SIEVELET_DEVICE void fill_stage(Block& block, const CUtensorMap& x, const Stretch& stretch, int k,
                                int tiles, uint32_t step, int steps) {
  const SparseTile& tile = stretch.tile;
  const Product& product = block.product;
  const uint32_t stage = block.pipeline.stage();
  const Barrier full = block.pipeline.full();
  if (block.plan.transposes_x) BoxTransposer::reclaim_stage();
  // Behind the large boxes, these small copies would hold up the stage.
  load_bytes(stage + block.offsets, stretch.offsets(product, k), bands::offset_bytes, full);
  if (steps > 0) {
    load_bytes(stage + block.values,
               product.weights + product.layout.values + size_t{step} * bands::step_bytes,
               steps * bands::step_bytes, full);
    load_bytes(stage + block.rows,
               product.weights + product.layout.bands().indices + size_t{step} * block.row_bytes,
               steps * block.row_bytes, full);
  }
  const int across = boxes_across(product);
  const auto for_each_box = [&](auto load) {
#pragma unroll 1
    for (int box = 0; box < tiles * across; ++box) {
      load(stage + box * bands::box_bytes, tile.token + (box & (across - 1)) * 64,
           (k + (box >> (across - 1))) * depth_tile);
    }
  };
  int bytes = bands::offset_bytes + steps * (bands::step_bytes + block.row_bytes);
  if (block.plan.transposes_x) {
    const BoxTransposer transposer(block.pipeline);
    for_each_box([&](uint32_t to, int token, int column) {
      transposer.load(to, x, token, column, tile.matrix);
    });
    transposer.announce(tiles * across);
  } else {
    for_each_box([&](uint32_t to, int token, int column) {
      load_box(to, x, token, column, tile.matrix, full);
    });
    bytes += tiles * across * depth_tile * 128;
  }
  expect_bytes(full, bytes);
}

SIEVELET_DEVICE void produce(Block block, const CUtensorMap& x) {
  const Product& product = block.product;
  const int depth = block.plan.stage_depth;
  Stretch next(product, blockIdx.x);
  wait_for_previous_kernel();
  while (next.index < block.plan.tiles) {
    const Stretch stretch = next;
    next = stretch.next(product);
#pragma unroll 1
    for (int k = stretch.k; k < stretch.end; k += depth) {
      const int tiles = min(depth, stretch.end - k);
      uint32_t step = __shfl_sync(all_lanes, stretch.first_step, k - stretch.k);
      const uint32_t end = __shfl_sync(all_lanes, stretch.first_step, k - stretch.k + tiles);
      do {
        const int steps = min(int(end - step), block.plan.stage_steps);
        block.pipeline.wait_until_empty();
        if (is_elected()) fill_stage(block, x, stretch, k, tiles, step, steps);
        block.pipeline.advance();
        step += steps;
      } while (step < end);
    }
  }
  if (!block.plan.transposes_x) return;
  block.pipeline.wait_until_empty();
  if (is_elected()) BoxTransposer(block.pipeline).announce(0);
}

/// A band's steps in a stage: a run in its first tile of K, and one in its second.
struct Runs {
  int begin;
  int end;
  int second_begin;
  int second_end;
};

/// The steps of a stage that has `tiles` tiles of K, of which earlier stages had `passed` steps.
/// Counts this stage's to those, or starts over if it is the last for its tiles.
SIEVELET_DEVICE Runs read_runs(const Block& block, int band, int tiles, int& passed) {
  const int room = block.plan.stage_steps;
  if (const int run = block.product.layout.bands().run;
      run > 0 && tiles == 1 && run * bands::per_block <= room) {
    return {band * run, (band + 1) * run, (band + 1) * run, (band + 1) * run};
  }
  const uint32_t offsets = block.pipeline.stage() + block.offsets;
  const uint32_t first = read_word(offsets) + passed;
  const auto bound = [&](int i) { return int(read_word(offsets + 4 * i) - first); };
  const auto clipped = [&](int i) { return min(max(bound(band + i), 0), room); };
  passed = bound(tiles * bands::per_block) > room ? passed + room : 0;
  return {clipped(0), clipped(1), clipped(tiles == 1 ? 1 : bands::per_block),
          clipped(tiles == 1 ? 1 : bands::per_block + 1)};
}

/// A warp's part in the stages of one tile.
template <int Tokens, class Rows>
struct BandReader {
  Block& block;
  uint32_t (&acc)[Tokens];
  Rows rows;
  int my_rows = kept_in_register(block.rows + rows.first_slot());
  int my_values = kept_in_register(block.values + lane_index() * 16);

  SIEVELET_DEVICE void multiply_tile(int band, int depth_tiles) {
    const int steps = block.product.layout.bands().run * block.plan.stage_depth;
    if (steps % 2 == 0 && steps * bands::per_block == block.plan.stage_steps) {
      multiply_pairs(band, depth_tiles);
      depth_tiles &= block.plan.stage_depth - 1;
    }
    multiply_listed(band, depth_tiles);
  }

 private:
  /// For any pattern.
  SIEVELET_DEVICE void multiply_listed(int band, int depth_tiles) {
    int passed = 0;
#pragma unroll 1
    while (depth_tiles > 0) {
      const int tiles = min(depth_tiles, block.plan.stage_depth);
      block.pipeline.wait_until_full();
      const Runs runs = read_runs(block, band, tiles, passed);
      int step = runs.begin == runs.end ? runs.second_begin : runs.begin;
      read(step, step >= runs.end);
#pragma unroll 1
      while (step < runs.second_end) {
        const int current = step;
        step = step + 1 == runs.end ? runs.second_begin : step + 1;
        multiply(current, step, step >= runs.end);
      }
      release();
      if (passed == 0) depth_tiles -= tiles;
    }
  }

  /// For a `Layout::run` that gives each stage an even number of a band's steps. Nothing is looked
  /// up, and the loads of each second step overlap the products of the first.
  SIEVELET_DEVICE void multiply_pairs(int band, int depth_tiles) {
    const int run = block.product.layout.bands().run;
    const bool apart = block.plan.stage_depth == 2;
#pragma unroll 1
    for (; depth_tiles >= block.plan.stage_depth; depth_tiles -= block.plan.stage_depth) {
      block.pipeline.wait_until_full();
      int step = band * run;
#pragma unroll 1
      do {
        const int second = step + (apart ? bands::per_block * run : 1);
        read(step, false);
        multiply(step, second, apart);
        rows.multiply(acc, 0, values_of(second), [] {});
        step += apart ? 1 : 2;
      } while (step < (band + 1) * run);
      release();
    }
  }

  SIEVELET_DEVICE void read(int step, bool in_second_tile) {
    const uint32_t stage = block.pipeline.stage();
    rows.read(stage + my_rows + step * rows.bytes,
              stage + (in_second_tile ? rows.tile_bytes(Tokens) : 0));
  }

  [[nodiscard]] SIEVELET_DEVICE StepValues values_of(int step) const {
    const uint32_t values = block.pipeline.stage() + my_values + step * bands::step_bytes;
    return {{read_words(values), read_words(values + 512)}};
  }

  SIEVELET_DEVICE void multiply(int step, int next, bool in_second_tile) {
    rows.multiply(acc, 0, values_of(step), [&] { read(next, in_second_tile); });
  }

  /// Comes after a loop of steps: in one block with their loads, it could overtake them.
  SIEVELET_DEVICE void release() {
    block.pipeline.empty().arrive();
    block.pipeline.advance();
  }
};

template <int Tokens, bool Fused>
SIEVELET_DEVICE void consume(Block block, const Program& program, const CUtensorMap& result,
                             int band) {
  const Product& product = block.product;
  const Plan& plan = block.plan;
  const auto feature_in = [&](const SparseTile& tile) {
    return band_feature(product, tile.across * bands::per_block + band);
  };
  SparseTile next(product, blockIdx.x);
  int next_feature = feature_in(next);
  const TmaStores store{block.memory, result};
  wait_for_previous_kernel();
  for (int index = blockIdx.x; index < plan.tiles;) {
    const SparseTile tile = next;
    const BandEpilogue<Tokens> epilogue{
        {product, program, tile, next_feature,
         uint32_t(plan.stages * block.stage_bytes + band * plan.staging_bytes)}};
    next = {product, uint32_t(index += gridDim.x)};
    next_feature = feature_in(next);
    const auto terms = epilogue.template terms<Fused>();
    // Any sooner, and a residual would hold up the first stage.
    if (Fused && program.fused.adds_residual) block.pipeline.wait_until_full();
    epilogue.template ask_for_operands<Fused>(store);
    uint32_t acc[Tokens] = {};
#pragma unroll
    for (uint32_t& sum : acc) pin(sum);  // or each loop of steps clears them again
    const int depth_tiles = tile.share_of(product, product.layout.depth_tiles()).size();
    with_step_rows<Tokens>(product, [&](auto rows) {
      BandReader<Tokens, decltype(rows)>{block, acc, rows}.multiply_tile(band, depth_tiles);
    });
    if (plan.cluster > 1 &&
        !add_across_cluster(acc, Tokens, has_integer_sums(product), block.memory, plan, band)) {
      break;
    }
    epilogue.template finish<Fused>(acc, terms, store);
  }
  if constexpr (Fused) TmaStores::drain();
}

template <int Tokens, bool Fused>
__global__ void __launch_bounds__(threads, 1)
    bands_sm90_kernel(const __grid_constant__ CUtensorMap x,
                      const __grid_constant__ CUtensorMap result,
                      const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  Block block{product};
  const bool transposes = product.plan.transposes_x;
  if (threadIdx.x == 0) {
    prefetch_map(x);
    if (Fused && stores_by_tma(program)) prefetch_map(result);
    block.pipeline.initialize(1 + transposes * 32 * BoxTransposer::warps, band_threads);
    if (transposes) BoxTransposer::initialize(block.pipeline, product.plan.stages);
    SplitK<false>::initialize(product.plan, block.memory);
    publish_barriers();
  }
  clear_zero_rows(product.plan.stages, block.stage_bytes, block.boxes);
  __syncthreads();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      produce(block, x);
    } else if (transposes) {
      BoxTransposer(block.pipeline).run(warp - 1);
    }
  } else {
    grow_registers<232>();
    consume<Tokens, Fused>(block, program, result, warp - 4);
  }
}

}  // namespace

void bands_sm90(const Context& context, const Product& given, const Program& program) {
  const Plan& plan = given.plan;
  const CUtensorMap x = tile_map(given.x, plan.transposes_x ? BoxTransposer::side : depth_tile);
  const Product product = with_tokens_as_columns(given);
  with_band_variant(product, program, [&]<int Tokens, bool Fused>() {
    launch<bands_sm90_kernel<Tokens, Fused>>(
        context, {plan.blocks, threads, plan.shared_bytes, plan.cluster}, x,
        Fused ? result_map(product, program, bands::features) : CUtensorMap(), product, program);
  });
}

}  // namespace sievelet::cuda

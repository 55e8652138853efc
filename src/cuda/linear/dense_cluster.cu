// The dense int8 product on Hopper, for shapes with few tiles: few tokens, or a long K.
//
// A block makes one tile, with a warpgroup for each 64 tokens and two last warps that load. The
// blocks of a cluster split K, and send each other their sums. Blocks are small enough for the next
// kernel's to move in beside them and start on their weights. That keeps memory busy, so nothing
// after the last product may wait for it.
#include "cuda/common/launch.hpp"
#include "cuda/common/mailbox.cuh"
#include "cuda/common/program_argument.cuh"
#include "cuda/common/tile_map.hpp"
#include "cuda/common/wgmma.cuh"
#include "cuda/kernels.hpp"
#include "cuda/linear/dense_shortcut.cuh"

namespace sievelet::cuda {
namespace {

constexpr int loading_threads = 64;
constexpr int chunk_sums = 2 * piece;  ///< of one thread

struct Block {
  const Product& product;
  const Program& program;
  const Plan& plan = product.plan;
  uint32_t memory = shared_base();
  int consumers = int(blockDim.x) - loading_threads;
  int rank = int(blockIdx.x & (plan.cluster - 1));
  DenseTile tile{product, blockIdx.x / plan.cluster};
  Share share{product.layout.depth_tiles(), rank, plan.cluster};
  uint32_t barriers = memory + plan.shared_bytes - barrier_bytes;
  /// A stage is the tokens, then the weights. With fewer than 64 tokens `wgmma` reads on into the
  /// weights, for rows that are never stored.
  Pipeline pipeline{memory, blocks::stage_bytes(plan.tile_tokens, plan.tile_features), plan.stages,
                    barriers};

  /// Opens when the kernel before this one has finished.
  [[nodiscard]] SIEVELET_DEVICE Barrier started() const { return {barriers + barrier_bytes - 8}; }

  [[nodiscard]] SIEVELET_DEVICE TileTerms& terms() const {
    return reinterpret_cast<TileTerms*>(shared_memory() + plan.shared_bytes - barrier_bytes)[-1];
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t ones() const {
    return barriers - blocks::terms_bytes - blocks::ones_bytes;
  }
};

SIEVELET_DEVICE void load_weights(Block block) {
  const Plan& plan = block.plan;
  Pipeline& pipeline = block.pipeline;
  const int64_t start = int64_t{block.share.begin} * blocks::bytes;
  const uint8_t* first = block.tile.weights(block.product, 0) + start;
  const uint8_t* second = block.tile.weights(block.product, 1) + start;
  const auto began = static_cast<uint32_t>(clock());
#pragma unroll 1
  for (int k = 0; k < block.share.size(); ++k, pipeline.advance()) {
    // A long queue for memory would hold up the last stores of the kernel before this one.
    while (k < plan.stages && uint32_t(clock()) - began < k * plan.pace &&
           !block.started().has_opened()) {
    }
    const uint32_t to = pipeline.stage() + plan.tile_tokens * depth_tile;
    pipeline.wait_until_empty();
    expect_bytes(pipeline.full(), plan.tile_features * depth_tile);
    load_bytes(to, first, blocks::bytes, pipeline.full());
    if (plan.tile_features > blocks::features) {
      load_bytes(to + blocks::bytes, second, blocks::bytes, pipeline.full());
    }
    first += blocks::bytes;
    second += blocks::bytes;
  }
}

SIEVELET_DEVICE void load_tokens(Block block, const CUtensorMap& x) {
  Pipeline& pipeline = block.pipeline;
  prefetch_map(x);
  wait_for_previous_kernel();
  block.started().arrive();
#pragma unroll 1
  for (int k = block.share.begin; k < block.share.end; ++k, pipeline.advance()) {
    pipeline.wait_until_empty();
    expect_bytes(pipeline.full(), block.plan.tile_tokens * depth_tile);
    load_box(pipeline.stage(), x, k * depth_tile, block.tile.token, 0, pipeline.full());
  }
  let_next_kernel_start();  // any sooner, and its blocks would take processors from this one's
}

/// With `SumsTokens` a narrow product with ones gives the sums of a thread's two tokens too.
template <DType X, int Features, bool SumsTokens>
SIEVELET_DEVICE void multiply_share(const Block& block, int warpgroup,
                                    uint32_t (&sums)[Features / 2], uint32_t (&token_sums)[4]) {
  Pipeline pipeline = block.pipeline;
  const int token_bytes = block.plan.tile_tokens * depth_tile;
  const bool releases = lane_index() == 0;
  const uint64_t ones = matrix_descriptor(block.ones(), 128, 128, false);
  settle(sums);
  if constexpr (SumsTokens) settle(token_sums);
  Barrier previous = pipeline.empty();
#pragma unroll 1
  for (int k = 0; k < block.share.size(); ++k, pipeline.advance()) {
    const uint64_t x = swizzled_rows(pipeline.stage() + warpgroup * 64 * depth_tile);
    const uint64_t w = swizzled_rows(pipeline.stage() + token_bytes);
    pipeline.wait_until_full();
    begin_products();
#pragma unroll
    for (int depth = 0; depth < depth_tile; depth += 32) {
      wgmma<X, Features>(sums, x + (depth >> 4), w + (depth >> 4), 1);
      if constexpr (SumsTokens) wgmma<X, 8>(token_sums, x + (depth >> 4), ones, 1);
    }
    commit_products();
    wait_for_products<1>();
    if (k > 0 && releases) previous.arrive();
    previous = pipeline.empty();
  }
  wait_for_products<0>();
  settle(sums);
  if constexpr (SumsTokens) settle(token_sums);
}

template <int Count>
SIEVELET_DEVICE void take_off_zero_points(const TileTerms& terms, const uint32_t (&token_sums)[4],
                                          uint32_t (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int column = i / chunk_sums * chunk_features + lane_index() % 4 * piece + i % piece;
    sums[i / chunk_sums * chunk_sums + sum_index(i % chunk_sums)] -=
        token_sums[i / piece % 2 * 2] * terms.columns.zero_point[column];
  }
}

/// Brings a warp's sums together. The chunks of all warps are dealt out to the blocks in turn, and
/// each block gets the others' sums for its own in its stages, which are done with.
struct Exchange {
  const Block& block;
  int warp;
  int cluster = block.plan.cluster;
  int chunks = block.tile.chunks();
  int passes = block.product.fused_gate != 0 ? 2 : 1;

  [[nodiscard]] SIEVELET_DEVICE int first_chunk() const {
    return (block.rank - warp * chunks) & (cluster - 1);
  }

  /// Where the block that finishes a chunk keeps block `from`'s sums. A gate's follow the values'.
  [[nodiscard]] SIEVELET_DEVICE uint32_t address(int chunk, bool of_gate, int from) const {
    const int part = ((warp * chunks + chunk) & -cluster) + from;
    return block.memory + (part * passes + of_gate) * chunk_sums * 128 + lane_index() * 16;
  }

  template <int Count>
  SIEVELET_DEVICE void deal_out(const uint32_t (&sums)[Count]) const {
    const Mailboxes mailboxes(block.barriers);
    int kept = 0;
#pragma unroll
    for (int i = 0; i < Count / chunk_sums; ++i) {
      const int chunk = i & (chunks - 1);
      const int owner = (warp * chunks + chunk) & (cluster - 1);
      const uint32_t to = address(chunk, i >= chunks, block.rank);
      if (owner != block.rank) {
        mailboxes.send<chunk_sums>(owner, warp, to, sums + i * chunk_sums);
        continue;
      }
      kept += chunk_sums;
#pragma unroll
      for (int at = 0; at < chunk_sums; at += 4)
        write_words(to + at * 128, sums + i * chunk_sums + at);
    }
    if (cluster > 1) mailboxes.receive(warp, kept * (cluster - 1));
  }

  SIEVELET_DEVICE void add_up(int chunk, int pass, float (&values)[chunk_sums]) const {
    uint32_t totals[chunk_sums] = {};
#pragma unroll 1
    for (int from = 0; from < cluster; ++from) {
#pragma unroll
      for (int i = 0; i < chunk_sums; i += 4) {
        const uint4 part = read_words(address(chunk, pass == gate_pass, from) + i * 128);
        totals[i] += part.x, totals[i + 1] += part.y, totals[i + 2] += part.z,
            totals[i + 3] += part.w;
      }
    }
#pragma unroll
    for (int i = 0; i < chunk_sums; ++i) values[i] = __uint_as_float(totals[sum_index(i)]);
  }
};

template <DType X, int Features, bool SumsTokens>
SIEVELET_DEVICE void multiply_and_exchange(const Block& block, int warp) {
  uint32_t sums[Features / 2] = {};
  uint32_t token_sums[4] = {};
  multiply_share<X, Features, SumsTokens>(block, warp / 4, sums, token_sums);
  synchronize_consumers(block.consumers);
  if (block.plan.cluster > 1) meet_cluster();
  if (16 * warp >= block.tile.rows(block.program)) return;
  if constexpr (SumsTokens) take_off_zero_points(block.terms(), token_sums, sums);
  Exchange{block, warp}.deal_out(sums);
}

template <int Features>
SIEVELET_DEVICE void multiply(const Block& block, int warp) {
  with_dtype<DType::int8, DType::uint8>(block.product.x.dtype, [&](auto x_type) {
    constexpr DType x = decltype(x_type)::value;
    block.product.layout.type.has_zero_points
        ? multiply_and_exchange<x, Features, true>(block, warp)
        : multiply_and_exchange<x, Features, false>(block, warp);
  });
}

/// The zero point of the feature that this thread stages.
SIEVELET_DEVICE int zero_point_for(const Block& block) {
  const Product& product = block.product;
  if (!product.layout.type.has_zero_points || threadIdx.x >= block.plan.tile_features) return 0;
  const int first = block.tile.first_feature(product, threadIdx.x / blocks::features);
  return weight_array<int32_t>(
      product, product.layout.quantization.zero_points)[first + threadIdx.x % blocks::features];
}

/// `Blocks` is 0 to interpret the program, 1 for its shortcut, and 2 for that with a gate.
template <int Blocks>
SIEVELET_DEVICE void consume(const Block& block, int warp) {
  using ChunkShortcut = DenseShortcut<2, (Blocks > 1 ? 2 : 1), 1>;
  const Program& program = block.program;
  const DenseTile& tile = block.tile;
  const Exchange exchange{block, warp};
  const int cluster = block.plan.cluster;
  const auto row = [&] { return warp * 16 + lane_index() / 4; };
  const auto shortcut_for = [&](int chunk) {
    return ChunkShortcut(program, tile, row(), chunk * chunk_features + lane_index() % 4 * piece);
  };
  if (warp == 1 && block.rank == 0) prefetch_operands(program, tile.patch());
  const int zero_point = zero_point_for(block);
  wait_for_previous_kernel();
  typename ChunkShortcut::Residual residuals[2];
  if constexpr (Blocks > 0) {
    shortcut_for(exchange.first_chunk()).fetch(residuals[0]);
    if (block.plan.tile_features == blocks::features)
      shortcut_for(exchange.first_chunk() + cluster).fetch(residuals[1]);
  }
  if (threadIdx.x < 128) {
    if (Blocks > 0) block.terms().stage(program, tile, threadIdx.x);
    block.terms().columns.zero_point[threadIdx.x] = zero_point;
  }
  if (block.plan.tile_features == blocks::features) {
    multiply<blocks::features>(block, warp);
  } else {  // which has no registers to spare for the second residual
    multiply<2 * blocks::features>(block, warp);
    residuals[1] = {};
    if constexpr (Blocks > 0) shortcut_for(exchange.first_chunk() + cluster).fetch(residuals[1]);
  }
  if (row() >= tile.rows(program)) return;

#pragma unroll 1
  for (int chunk = exchange.first_chunk(); chunk < tile.chunks(); chunk += cluster) {
    if constexpr (Blocks == 0) {
      const Place place{tile.token + row(), 8, tile.token + tile.rows(program),
                        tile.column_of(chunk)};
      finish<2, true>(program, place, [&](int pass, float(&values)[chunk_sums]) {
        exchange.add_up(chunk, pass, values);
      });
    } else {
      typename ChunkShortcut::Residual later;
      shortcut_for(chunk + 2 * cluster).fetch(later);
      float values[Blocks][chunk_sums];
      exchange.add_up(chunk, value_pass, values[0]);
      if constexpr (Blocks > 1) exchange.add_up(chunk, gate_pass, values[1]);
      shortcut_for(chunk).finish(values, block.terms(), residuals[0]);
      residuals[0] = residuals[1];
      residuals[1] = later;
    }
  }
}

template <int Blocks>
__global__ void __launch_bounds__(2 * 128 + loading_threads, 2)
    dense_cluster_kernel(const __grid_constant__ CUtensorMap x,
                         const __grid_constant__ Product product,
                         const __grid_constant__ ProgramArgument<(Blocks > 0)> program) {
  const Block block{product, *program};
  if (threadIdx.x == 0) {
    block.pipeline.initialize(2, block.consumers / 32);
    block.started().initialize(1);
    Mailboxes(block.barriers).initialize();
    publish_barriers();
  }
  if (product.layout.type.has_zero_points && threadIdx.x < blocks::ones_bytes / 4) {
    write_word(block.ones() + 4 * threadIdx.x, 0x01010101);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < block.consumers / 32) return consume<Blocks>(block, warp);
  if (lane_index() != 0) return;
  warp == block.consumers / 32 ? load_weights(block) : load_tokens(block, x);
}

}  // namespace

void dense_cluster(const Context& context, const Product& product, const Program& program) {
  const Plan& plan = product.plan;
  const Geometry geometry{plan.blocks, 128 * ceil_div(plan.tile_tokens, 64) + loading_threads,
                          plan.shared_bytes, plan.cluster};
  const CUtensorMap x = tile_map(product.x, plan.tile_tokens);
  if (!has_dense_shortcut(program)) {
    return launch<dense_cluster_kernel<0>>(context, geometry, x, product,
                                           ProgramArgument<false>(program));
  }
  const ProgramArgument<true> shortcut(program);
  if (program.gated)
    return launch<dense_cluster_kernel<2>>(context, geometry, x, product, shortcut);
  launch<dense_cluster_kernel<1>>(context, geometry, x, product, shortcut);
}

}  // namespace sievelet::cuda

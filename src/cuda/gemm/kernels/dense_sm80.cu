// The dense int8 product with `cp.async` and `mma.sync`.
//
// Four warps share a tile of 128 features. Each takes half of the tokens, and the same 32 rows of
// both blocks of weights, so that a gate and its value meet in one thread.
#include "cuda/common/launch.hpp"
#include "cuda/kernels.hpp"
#include "cuda/gemm/epilogue/dense_subtile.cuh"

namespace sievelet::cuda {
namespace {

constexpr int threads = 128;
constexpr int tile_features = 2 * blocks::features;

/// Copies successive tiles of K into the stages: tokens first, then weights.
template <int Tokens>
class Loader {
 public:
  SIEVELET_DEVICE Loader(const Product& product, const DenseTile& tile, Share share)
      : x_(product.x),
        token_(tile.token),
        weights_{tile.weights(product, 0), tile.weights(product, 1)},
        next_(share.begin),
        end_(share.end) {}

  SIEVELET_DEVICE void load_next(uint32_t stage) {
    if (next_ < end_) {
      const int chunk = threadIdx.x % 8;
      const int depth = next_ * depth_tile + chunk * 16;
#pragma unroll
      for (int i = 0; i < Tokens * 8 / threads; ++i) {
        const int row = i * threads / 8 + threadIdx.x / 8;
        const uint8_t* from = x_.data + min(token_ + row, x_.rows - 1) * x_.row_bytes;
        // Past K a stage keeps stale bytes, which meet weights of zero.
        copy_async(stage + swizzled(row, chunk), from + depth, depth < x_.columns);
      }
#pragma unroll
      for (int at = 0; at < 2 * blocks::bytes; at += threads * 16) {
        copy_async(stage + Tokens * depth_tile + at + threadIdx.x * 16,
                   weights_[at / blocks::bytes] + int64_t{next_} * blocks::bytes +
                       at % blocks::bytes + threadIdx.x * 16);
      }
      ++next_;
    }
    commit_copies();
  }

 private:
  const Activations& x_;
  int token_;
  const uint8_t* weights_[2];
  int next_;
  int end_;
};

/// `sums` is [16 tokens][block of weights][8 features].
template <DType X, int Slabs>
SIEVELET_DEVICE void multiply_stage(uint32_t (&sums)[Slabs][2][4][4], uint32_t x, uint32_t w) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < depth_tile / 32; ++step) {
    uint32_t weights[2][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * blocks::features + i % 2 * 16 + lane / 16 * 8 + lane % 8;
      load_matrices(weights[i / 2][i % 2], w + swizzled(row, 2 * step + lane / 8 % 2));
    }
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      uint32_t tokens[4];
      load_matrices(tokens, x + swizzled(slab * 16 + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const uint32_t* pair = weights[j / 4][j / 2 % 2] + j % 2 * 2;
        mma<X>(sums[slab][j / 4][j % 4], tokens, pair[0], pair[1]);
      }
    }
  }
}

/// Value `i` of a thread's rows of a block, from row `first` on.
template <int Slabs>
SIEVELET_DEVICE uint32_t sum_at(const uint32_t (&sums)[Slabs][2][4][4], int block, int first,
                                int i) {
  const int at = DenseAccLayout::accumulator(i % 16);
  return sums[first / 2 + i / 16][block][at / 4][at % 4];
}

template <int Slabs>
SIEVELET_DEVICE void interpret(const Program& program, const DenseTile& tile, int row, int half,
                               int split, const uint32_t (&sums)[Slabs][2][4][4]) {
  constexpr int rows = Slabs == 1 ? 2 : 4;
  constexpr int groups = 2 * Slabs / rows;
#pragma unroll 1
  for (int part = 0; part < groups * tile.columns / blocks::features; ++part) {
    const Place place{tile.token + row + part % groups * rows * 8, 8, program.rows,
                      tile.column_of(2 * (part / groups) + half), split};
    finish<rows, true>(program, place, [&](int pass, float(&values)[rows * piece]) {
      with_constant<2 * groups>(pass == gate_pass ? part + groups : part, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < rows * piece; ++i) {
          values[i] = distinct_copy<at>(sum_at(sums, at / groups, at % groups * rows, i));
        }
      });
    });
  }
}

template <int Slabs>
SIEVELET_DEVICE void run_fused(const Product& product, const Program& program,
                               const DenseTile& tile, int row, int half, int split,
                               const uint32_t (&sums)[Slabs][2][4][4]) {
  using Store = DirectStore<2 * Slabs, 1>;
  const int column = half * chunk_features + DenseAccLayout::first_column();
  const Store stores[2] = {{program, tile, row, column, split},
                           {program, tile, row, column + blocks::features, split}};
  typename Store::Subtile::Residual residuals[2] = {};
  stores[0].fetch(residuals[0]);
  stores[1].fetch(residuals[1]);
  auto& terms = *reinterpret_cast<TileTerms<tile_features>*>(shared_memory());  // on the stages
  __syncthreads();
  terms.template load<threads>(product, program, tile, threadIdx.x);
  wait_for_copies<0>();
  __syncthreads();

  typename Store::Subtile subtiles[2];
#pragma unroll
  for (int block = 0; block < 2; ++block) {
#pragma unroll
    for (int i = 0; i < 2 * Slabs * piece; ++i) {
      subtiles[block].values[i] = __uint_as_float(sum_at(sums, block, 0, i));
    }
    subtiles[block].dequantize(program.heads[value_pass], terms, row,
                               column + block * blocks::features);
  }
  subtiles[1].activate(program);
  program.gated ? subtiles[0].multiply(subtiles[1]) : subtiles[0].activate(program);
  stores[0].finish(subtiles[0], residuals[0]);
  if (!program.gated) stores[1].finish(subtiles[1], residuals[1]);
}

template <int Tokens, bool Short>
__global__ void __launch_bounds__(threads, 2)
    dense_sm80_kernel(const __grid_constant__ Product product,
                      const __grid_constant__ Program program) {
  constexpr int stages = blocks::sm80_stages(Tokens);
  constexpr int stage_bytes = blocks::stage_bytes(Tokens, tile_features);
  constexpr int slabs = Tokens / 32;
  const uint32_t memory = shared_base();
  const int first_token = warp_index() / 2 * Tokens / 2;
  const int half = warp_index() % 2;
  const int split = blockIdx.x % product.plan.splits;
  const DenseTile tile = DenseTile::at(blockIdx.x / product.plan.splits, product);
  const Share share(product.layout.depth_tiles(), split, product.plan.splits);

  wait_for_previous_kernel();
  Loader<Tokens> loader(product, tile, share);
  for (int stage = 0; stage < stages - 1; ++stage) loader.load_next(memory + stage * stage_bytes);
  if (warp_index() == 0) prefetch_operands(program, tile.patch());

  uint32_t sums[slabs][2][4][4] = {};
  with_dtype<DType::int8, DType::uint8>(product.x.dtype, [&](auto x_type) {
#pragma unroll 1
    for (int done = 0; done < share.size(); ++done) {
      wait_for_copies<stages - 2>();
      __syncthreads();
      loader.load_next(memory + (done + stages - 1) % stages * stage_bytes);
      const uint32_t stage = memory + done % stages * stage_bytes;
      multiply_stage<decltype(x_type)::value>(
          sums, stage + first_token * depth_tile,
          stage + (Tokens + half * chunk_features) * depth_tile);
    }
  });

  const int row = first_token + lane_index() / 4;
  if constexpr (Short) {
    run_fused(product, program, tile, row, half, split, sums);
  } else {
    interpret(program, tile, row, half, split, sums);
  }
}

template <int Tokens>
void launch_tiles(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, threads, product.plan.shared_bytes};
  if (has_dense_shortcut(program))
    return launch<dense_sm80_kernel<Tokens, true>>(context, geometry, product, program);
  launch<dense_sm80_kernel<Tokens, false>>(context, geometry, product, program);
}

}  // namespace

void dense_sm80(const Context& context, const Product& product, const Program& program) {
  (product.plan.tile_tokens == 32 ? launch_tiles<32> : launch_tiles<128>)(context, product,
                                                                          program);
}

}  // namespace sievelet::cuda

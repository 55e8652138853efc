// The kernel for weights in blocks on GPUs other than Hopper, with `cp.async` and `mma.sync`.
//
// Four warps share a tile of 128 features. Each takes half of the tokens, and the same 32 rows of
// both blocks of weights, so that a gate and its value meet in one thread.
#pragma once

#include "cuda/common/launch.hpp"
#include "cuda/gemm/epilogue/dense_subtile.cuh"

namespace sievelet::cuda::sm80 {

inline constexpr int threads = 128;
inline constexpr int tile_features = 2 * blocks::features;

/// [16 tokens][block of weights][8 features][4]
template <int Slabs>
using Sums = uint32_t[Slabs][2][4][4];

/// Copies successive K steps into the stages: tokens first, then weights.
template <class Format, int Tokens>
class Loader {
 public:
  SIEVELET_DEVICE Loader(const Product& product, const DenseTile& tile, Share share)
      : x_(product.x),
        token_(tile.token),
        weights_{tile.weights<Format>(product, 0), tile.weights<Format>(product, 1)},
        block_bytes_(BlockSteps::in<Format>(product.layout).block_bytes),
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
        if constexpr (std::is_same_v<Format, BlocksLayout>) {
          // Past K a stage keeps stale bytes, which meet weights of zero.
          copy_async(stage + swizzled(row, chunk), from + depth, depth < x_.columns);
        } else {  // where they could be NaN
          const int left = min(max((x_.columns << is_half(x_.dtype)) - depth, 0), 16);
          copy_start_async(stage + swizzled(row, chunk), from + (left > 0 ? depth : 0), left);
        }
      }
#pragma unroll
      for (int at = 0; at < 2 * blocks::bytes; at += threads * 16) {
        const int block = at / blocks::bytes;
        const int within = at % blocks::bytes + threadIdx.x % threads * 16;
        copy_async(stage + Tokens * depth_tile + block * block_bytes_ + within,
                   weights_[block] + int64_t{next_} * block_bytes_ + within, within < block_bytes_);
      }
      ++next_;
    }
    commit_copies();
  }

 private:
  const Activations& x_;
  int token_;
  const uint8_t* weights_[2];
  int block_bytes_;
  int next_;
  int end_;
};

/// How a warp multiplies a stage of dense int8 weights.
struct DenseWarp {
  using Format = BlocksLayout;

  template <class Body>
  static SIEVELET_DEVICE void with_type(const Product& product, Body body) {
    with_dtype<DType::int8, DType::uint8>(product.x.dtype, body);
  }

  /// Leaves the sums in `DenseAccLayout`.
  template <int Slabs>
  static SIEVELET_DEVICE void arrange(Sums<Slabs>&, uint32_t) {}

  template <DType X, int Slabs>
  static SIEVELET_DEVICE void multiply(Sums<Slabs>& sums, uint32_t x, uint32_t w, int half) {
    const int lane = lane_index();
    w += half * chunk_features * depth_tile;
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
};

/// Value `i` of a thread's rows of a block, from row `first` on.
template <int Slabs>
SIEVELET_DEVICE uint32_t sum_at(const Sums<Slabs>& sums, int block, int first, int i) {
  const int at = DenseAccLayout::accumulator(i % 16);
  return sums[first / 2 + i / 16][block][at / 4][at % 4];
}

template <int Slabs>
SIEVELET_DEVICE void interpret(const Program& program, const DenseTile& tile, int row, int half,
                               int split, const Sums<Slabs>& sums) {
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
                               const Sums<Slabs>& sums) {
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

template <class Warp, int Tokens, bool Short>
__global__ void __launch_bounds__(threads, 2)
    sm80_kernel(const __grid_constant__ Product product, const __grid_constant__ Program program) {
  constexpr int stages = blocks::sm80_stages(Tokens);
  const auto along_k = BlockSteps::in<typename Warp::Format>(product.layout);
  const int stage_bytes = along_k.stage_bytes(Tokens, tile_features);
  constexpr int slabs = Tokens / 32;
  const uint32_t memory = shared_base();
  const int first_token = warp_index() / 2 * Tokens / 2;
  const int half = warp_index() % 2;
  const int split = blockIdx.x % product.plan.splits;
  const DenseTile tile = DenseTile::at(blockIdx.x / product.plan.splits, product);
  const Share share(along_k.count, split, product.plan.splits);

  wait_for_previous_kernel();
  Loader<typename Warp::Format, Tokens> loader(product, tile, share);
  for (int stage = 0; stage < stages - 1; ++stage) loader.load_next(memory + stage * stage_bytes);
  if (warp_index() == 0) prefetch_operands(program, tile.patch());

  Sums<slabs> sums = {};
  Warp::with_type(product, [&](auto x_type) {
#pragma unroll 1
    for (int done = 0; done < share.size(); ++done) {
      wait_for_copies<stages - 2>();
      __syncthreads();
      loader.load_next(memory + (done + stages - 1) % stages * stage_bytes);
      const uint32_t stage = memory + done % stages * stage_bytes;
      Warp::template multiply<decltype(x_type)::value>(sums, stage + first_token * depth_tile,
                                                       stage + Tokens * depth_tile, half);
    }
  });
  Warp::arrange(sums, memory);

  const int row = first_token + lane_index() / 4;
  if constexpr (Short) {
    run_fused(product, program, tile, row, half, split, sums);
  } else {
    interpret(program, tile, row, half, split, sums);
  }
}

template <class Warp, int Tokens>
void launch_rows(const Context& context, const Product& product, const Program& program) {
  const Geometry geometry{product.plan.blocks, threads, product.plan.shared_bytes};
  if (has_dense_fused_epilogue(program))
    return launch<sm80_kernel<Warp, Tokens, true>>(context, geometry, product, program);
  launch<sm80_kernel<Warp, Tokens, false>>(context, geometry, product, program);
}

template <class Warp>
void launch_tiles(const Context& context, const Product& product, const Program& program) {
  (product.plan.tile_tokens == 32 ? launch_rows<Warp, 32>
                                  : launch_rows<Warp, 128>)(context, product, program);
}

}  // namespace sievelet::cuda::sm80

// One warp's work in the band kernels: 32 features times a tile's tokens.
//
// The block shares dense tiles of x. Each warp streams its own steps through a private ring, and
// gathers the rows that they name with `ldmatrix.trans`. Warps keep their own pace, so any pattern
// works. A `Feed` brings the tiles: `acquire` gives the address of the next one.
#pragma once

#include "cuda/sparse/band_step.cuh"

namespace sievelet::cuda {

inline constexpr int band_threads = 32 * bands::per_block;

SIEVELET_DEVICE int band_stage_bytes(const Product& product) {
  return product.plan.tile_tokens * (is_byte(product.x.dtype) ? 1 : 2) / 128 * bands::half_bytes;
}

SIEVELET_DEVICE Pipeline band_pipeline(const Plan& plan) {
  return {shared_address(shared_memory()) + plan.shared_bytes - barrier_bytes, plan.stages};
}

/// Clears the rows that empty slots read, below each half of each stage.
SIEVELET_DEVICE void clear_zero_rows(const Product& product) {
  constexpr int chunks = bands::zero_rows * 8;
  const int halves = product.plan.stages * band_stage_bytes(product) / bands::half_bytes;
  for (int i = threadIdx.x; i < halves * chunks; i += blockDim.x) {
    uint8_t* below = shared_memory() + i / chunks * bands::half_bytes + depth_tile * 128;
    reinterpret_cast<uint4*>(below)[i % chunks] = {};
  }
}

/// Keeps the next few steps of a band on their way into shared memory.
class StepRing {
 public:
  SIEVELET_DEVICE StepRing(const Product& product, uint8_t* memory)
      : product_(product), memory_(memory) {}

  SIEVELET_DEVICE void start(uint32_t begin, uint32_t end) {
    const int row_bytes = (is_byte(product_.x.dtype) ? 1024 : 512) / product_.layout.strip;
    next_ = begin;
    end_ = end;
    slot_ = 0;
#pragma unroll 1
    for (int slot = 0; slot < bands::ring_steps - 1; ++slot) request(slot, row_bytes);
  }

  /// The next step, which stays in place until the call after this one.
  SIEVELET_DEVICE const uint8_t* take() const {
    wait_for_copies<bands::ring_steps - 2>();
    __syncwarp();
    return memory_ + slot_ * bands::ring_step_bytes;
  }

  /// Follows each `take`, and reuses the slot of the one before.
  SIEVELET_DEVICE void refill(int row_bytes) {
    request(slot_ == 0 ? bands::ring_steps - 1 : slot_ - 1, row_bytes);
    slot_ = slot_ == bands::ring_steps - 1 ? 0 : slot_ + 1;
  }

 private:
  SIEVELET_DEVICE void request(int slot, int row_bytes) {
    if (next_ < end_) {
      const int mine = lane_index() * 16;
      const uint32_t to = shared_address(memory_) + slot * bands::ring_step_bytes + mine;
      const uint8_t* values =
          product_.weights + product_.layout.values + size_t{next_} * bands::step_bytes + mine;
      copy_async(to, values);
      copy_async(to + 512, values + 512);
      if (mine < row_bytes) {
        copy_async(to + bands::step_bytes,
                   product_.weights + product_.layout.indices + size_t{next_} * row_bytes + mine);
      }
    }
    ++next_;
    commit_copies();
  }

  const Product& product_;
  uint8_t* memory_;
  uint32_t next_ = 0;
  uint32_t end_ = 0;
  int slot_ = 0;
};

template <int Tokens, bool Hopper>
class BandWarp {
 public:
  SIEVELET_DEVICE BandWarp(const Product& product, const Program& program, int warp)
      : product_(product), program_(program), warp_(warp), ring_(product, memory()) {}

  template <class Feed>
  SIEVELET_DEVICE void run(Feed& feed) {
    const int tiles = static_cast<int>(product_.plan.tiles);
    prepare(blockIdx.x);
    wait_for_previous_kernel();
    feed.start();
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const SparseTile tile(product_, index);
      const int feature = weight_array<int32_t>(product_, product_.layout.order)[slot(tile)];
      if (program_.reads_arrays) {
        prefetch_operands(program_, tile.patch(product_, feature, bands::features, 0, Tokens));
      }
      uint32_t sums[Tokens / 16][4][4] = {};
      with_band_shape(product_, [&](auto x_type, auto strips) {
        constexpr DType x = decltype(x_type)::value;
        if constexpr (Tokens * size_of(x) >= 128) {
          multiply_tile<x, decltype(strips)::value>(feed, sums);
        }
      });
      const bool more = index + gridDim.x < tiles;
      if (Hopper && more) prepare(index + gridDim.x);
      finish_tile(tile, feature, sums);
      if (!Hopper && more) prepare(index + gridDim.x);  // only now is the ring free again
    }
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint8_t* memory() const {
    return shared_memory() + product_.plan.stages * band_stage_bytes(product_) +
           warp_ * bands::warp_bytes(Hopper);
  }

  [[nodiscard]] SIEVELET_DEVICE int slot(const SparseTile& tile) const {
    return tile.across * bands::per_block + warp_;
  }

  SIEVELET_DEVICE void prepare(int index) {
    const SparseTile tile(product_, index);
    const int depth_tiles = product_.layout.depth_tiles();
    const Share share(depth_tiles, tile.split, product_.plan.splits);
    offsets_ = weight_array<uint32_t>(product_, product_.layout.offsets) +
               int64_t{slot(tile)} * depth_tiles + share.begin;
    depth_tiles_ = share.size();
    ring_.start(offsets_[0], offsets_[depth_tiles_]);
  }

  template <DType X, int Strips, class Feed>
  SIEVELET_DEVICE void multiply_tile(Feed& feed, uint32_t (&sums)[Tokens / 16][4][4]) {
    uint32_t step = offsets_[0];
    uint32_t next_end = offsets_[1];
#pragma unroll 1
    for (int k = 0; k < depth_tiles_; ++k) {
      const uint32_t end = next_end;
      next_end = offsets_[min(k + 2, depth_tiles_)];
      const uint32_t x = feed.acquire();
#pragma unroll 1
      for (; step < end; ++step) multiply_step<X, Strips>(x, sums);
      feed.release();
    }
  }

  template <DType X, int Strips>
  SIEVELET_DEVICE void multiply_step(uint32_t x, uint32_t (&sums)[Tokens / 16][4][4]) {
    // For 16-bit types the four matrices are two runs of 8 slots by two runs of 8 tokens; for
    // bytes they are four runs of 8 slots by 16 tokens.
    const int lane = lane_index();
    const int my_slot = is_byte(X) ? lane : lane % 8 + lane / 16 * 8;
    const int my_chunk = is_byte(X) ? 0 : lane / 8 % 2;
    const uint8_t* step = ring_.take();
    uint32_t rows[Strips];
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      rows[strip] = x + swizzled(step[bands::step_bytes + strip * slots_of<X> + my_slot], my_chunk);
    }
    const auto* words = reinterpret_cast<const uint4*>(step);
    const StepValues values{{words[lane], words[32 + lane]}};
    ring_.refill(Strips * slots_of<X>);
#pragma unroll
    for (int slab = 0; slab < Tokens / 16; ++slab) {
      const int along = slab * 16 * size_of(X);
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        uint32_t tokens[4];
        load_matrices_transposed(tokens,
                                 (rows[strip] ^ along % 128) + along / 128 * bands::half_bytes);
        if constexpr (is_byte(X)) separate_token_pairs(tokens);
#pragma unroll
        for (int eighth = strip * 4 / Strips; eighth < (strip + 1) * 4 / Strips; ++eighth) {
          values.multiply<X>(eighth, sums[slab][eighth], tokens);
        }
      }
    }
  }

  SIEVELET_DEVICE void finish_tile(const SparseTile& tile, int feature,
                                   const uint32_t (&sums)[Tokens / 16][4][4]) {
    if (feature >= product_.layout.features) return;
    const WarpStaging staging(memory() + (Hopper ? bands::ring_bytes : 0));
    const bool paired = is_byte(product_.x.dtype);
    const int upper = lane_index() / 4 * (paired ? 2 : 1);
    const int tokens[2] = {upper, upper + (paired ? 1 : 8)};
    const int features = lane_index() % 4 * 2;
    __syncwarp();
#pragma unroll 1
    for (int chunk = 0; chunk < Tokens / 32; ++chunk) {
      if (tile.token + chunk * 32 >= product_.x.columns) break;
      with_constant<Tokens / 16>(2 * chunk + product_.features_are_columns, [&](auto constant) {
        constexpr int at = decltype(constant)::value;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const int token = tokens[i / 2 % 2] + i / 16 * 16;
          const int within = features + i / 4 % 4 * 8 + i % 2;
          float& cell = at % 2 == 1 ? staging.at<32>(token, within) : staging.at<32>(within, token);
          cell = distinct_copy<at>(sums[at / 2 * 2 + i / 16][i / 4 % 4][i % 4]);
        }
      });
      staging.finish_patch(program_, tile.patch(product_, feature, bands::features, chunk * 32, 32),
                           tile.split);
    }
  }

  const Product& product_;
  const Program& program_;
  const int warp_;
  StepRing ring_;
  const uint32_t* offsets_ = nullptr;
  int depth_tiles_ = 0;
};

}  // namespace sievelet::cuda

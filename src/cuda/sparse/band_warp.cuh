// One warp's work in the band kernels: 32 features times a tile's tokens.
//
// The block shares dense tiles of x. Each warp streams its own steps through a private ring, and
// gathers the rows that they name with `ldmatrix.trans`. Warps keep their own pace, so any pattern
// works. A `Feed` brings the tiles: `acquire` gives the address of the next one.
#pragma once

#include "cuda/sparse/band_epilogue.cuh"
#include "cuda/sparse/band_step.cuh"

namespace sievelet::cuda {

inline constexpr int band_threads = 32 * bands::per_block;

SIEVELET_DEVICE int band_stage_bytes(const Product& product) {
  return product.plan.tile_tokens * (is_byte(product.x.dtype) ? 1 : 2) / 128 * bands::half_bytes;
}

SIEVELET_DEVICE Pipeline band_pipeline(const Product& product, uint32_t memory) {
  return {memory, band_stage_bytes(product), product.plan.stages,
          memory + product.plan.shared_bytes - barrier_bytes};
}

/// Calls `launch` with a tile's tokens, and whether the epilogue takes its shortcut, as constants.
template <class Launch>
void with_band_variant(const Product& product, const Program& program, Launch launch) {
  const bool narrow = product.plan.tile_tokens == 64;
  if (has_sparse_shortcut(product, program)) {
    return narrow ? launch.template operator()<64, true>()
                  : launch.template operator()<128, true>();
  }
  narrow ? launch.template operator()<64, false>() : launch.template operator()<128, false>();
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

/// Keeps the next few steps of a band on their way into shared memory. Addresses are this lane's.
class StepRing {
 public:
  SIEVELET_DEVICE explicit StepRing(uint32_t memory) : first_(memory + lane_index() * 16) {}

  SIEVELET_DEVICE void start(const Product& product, uint32_t begin, uint32_t end) {
    const Layout& layout = product.layout;
    const int row_bytes = step_row_bytes(product);
    const int mine = lane_index() * 16;
    values_ = product.weights + layout.values + size_t{begin} * bands::step_bytes + mine;
    rows_ = product.weights + layout.indices + size_t{begin} * row_bytes + mine;
    left_ = end - begin;
    rows_left_ = mine < row_bytes ? left_ : 0;
#pragma unroll
    for (int slot = 0; slot < bands::ring_steps - 1; ++slot) {
      request(first_ + slot * bands::ring_step_bytes, row_bytes);
    }
    current_ = first_;
    previous_ = last();
  }

  /// Waits for the current step, and with `Ahead` 1 for the next.
  template <int Ahead>
  SIEVELET_DEVICE void wait() const {
    wait_for_copies<bands::ring_steps - 2 - Ahead>();
    __syncwarp();
  }

  [[nodiscard]] SIEVELET_DEVICE uint32_t current() const { return current_; }

  /// Moves on, and reuses the slot of the step before, which every lane is done with.
  SIEVELET_DEVICE void advance(int row_bytes) {
    request(previous_, row_bytes);
    previous_ = current_;
    current_ = current_ == last() ? first_ : current_ + bands::ring_step_bytes;
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint32_t last() const {
    return first_ + (bands::ring_steps - 1) * bands::ring_step_bytes;
  }

  SIEVELET_DEVICE void request(uint32_t slot, int row_bytes) {
    copy_async(slot, values_, left_ > 0);
    copy_async(slot + 512, values_ + 512, left_ > 0);
    copy_async(slot + bands::step_bytes, rows_, rows_left_ > 0);
    commit_copies();
    values_ += bands::step_bytes;
    rows_ += row_bytes;
    --left_;
    --rows_left_;
  }

  uint32_t first_;
  uint32_t current_ = 0;
  uint32_t previous_ = 0;
  const uint8_t* values_ = nullptr;
  const uint8_t* rows_ = nullptr;
  int left_ = 0;
  int rows_left_ = 0;
};

template <int Tokens, bool Short, class Feed>
class BandWarp {
 public:
  SIEVELET_DEVICE BandWarp(const Product& product, const Program& program, Feed& feed,
                           uint32_t memory, int warp)
      : product_(product),
        program_(program),
        feed_(feed),
        memory_(memory),
        warp_(warp),
        ring_(memory + own_memory()) {}

  SIEVELET_DEVICE void run() {
    Work next = work_at(blockIdx.x);
    start(next);
    wait_for_previous_kernel();
    feed_.start();
    for (int index = blockIdx.x; index < product_.plan.tiles;) {
      const SparseTile tile = next.tile;
      const int feature = next.feature;
      // What the next tile starts from is asked for a whole tile early.
      index += gridDim.x;
      const bool more = index < product_.plan.tiles;
      if (more) next = work_at(index);
      const WarpTerms terms = Short ? WarpTerms(product_, program_, tile, feature) : WarpTerms();
      if (!Short && program_.reads_arrays) {
        prefetch_operands(program_, tile.patch(product_, feature, bands::features, 0, Tokens));
      }
      uint32_t sums[Tokens] = {};
      with_band_shape(product_, [&](auto x_type, auto strips) {
        constexpr DType x = decltype(x_type)::value;
        if constexpr (Tokens * size_of(x) >= 128) multiply_tile<x, decltype(strips)::value>(sums);
      });

      if (Feed::hopper && more) start(next);
      __syncwarp();
      if (feed_.add_shares(sums, warp_) && feature < product_.layout.features) {
        const BandEpilogue<Tokens> epilogue{product_, program_, tile, feature,
                                            own_memory() + (Feed::hopper ? bands::ring_bytes : 0)};
        if constexpr (Short) epilogue.take_shortcut(sums, terms, memory_);
        if constexpr (!Short) epilogue.interpret(sums);
      }
      if (!Feed::hopper && more) start(next);  // only now is the ring free again
    }
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE uint32_t own_memory() const {
    return product_.plan.stages * band_stage_bytes(product_) +
           warp_ * bands::warp_bytes(Feed::hopper);
  }

  /// A tile, and what the weight's tables say of this warp's band in it.
  struct Work {
    SparseTile tile;
    int feature;
    const uint32_t* offsets;
    int depth_tiles;
    uint32_t begin;
    uint32_t end;
    uint32_t tile_end;  ///< of one of the first 32 tiles of K in each lane
  };

  [[nodiscard]] SIEVELET_DEVICE Work work_at(int index) const {
    const Layout& layout = product_.layout;
    const SparseTile tile(product_, index);
    const int slot = tile.across * bands::per_block + warp_;
    const Share share = tile.share_of(product_, layout.depth_tiles());
    const uint32_t* offsets = weight_array<uint32_t>(product_, layout.offsets) +
                              int64_t{slot} * layout.depth_tiles() + share.begin;
    return {tile,
            weight_array<int32_t>(product_, layout.order)[slot],
            offsets,
            share.size(),
            offsets[0],
            offsets[share.size()],
            offsets[min(lane_index() + 1, share.size())]};
  }

  SIEVELET_DEVICE void start(const Work& work) {
    offsets_ = work.offsets;
    depth_tiles_ = work.depth_tiles;
    step_ = work.begin;
    tile_ends_ = work.tile_end;
    __syncwarp();
    ring_.start(product_, work.begin, work.end);
  }

  /// Where the rows that this lane names in the ring's current step lie in a tile of x. For 16-bit
  /// types `ldmatrix` takes two runs of 8 slots by two runs of 8 tokens; for bytes, four runs of 8
  /// slots by 16 tokens.
  template <DType X, int Strips>
  SIEVELET_DEVICE void read_rows(uint32_t (&rows)[Strips], int from_lane, int chunk) const {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      rows[strip] = swizzled(read_byte(ring_.current() + from_lane + strip * slots_of<X>), chunk);
    }
  }

  template <DType X, int Strips>
  SIEVELET_DEVICE void multiply_tile(uint32_t (&sums)[Tokens]) {
    const int lane = lane_index();
    const int my_slot = is_byte(X) ? lane : lane % 8 + lane / 16 * 8;
    const int from_lane = kept_in_register(bands::step_bytes + my_slot - 16 * lane);
    const int chunk = is_byte(X) ? 0 : kept_in_register(lane / 8 % 2);
    uint32_t rows[Strips];
    ring_.template wait<0>();
    read_rows<X>(rows, from_lane, chunk);
    for (int first = 0; first < depth_tiles_; first += 32) {
      const uint32_t later_ends = offsets_[min(first + 33 + lane, depth_tiles_)];
#pragma unroll 1
      for (int k = 0; k < min(32, depth_tiles_ - first); ++k) {
        const uint32_t end = __shfl_sync(all_lanes, tile_ends_, k);
        const uint32_t x = feed_.acquire();
#pragma unroll 1
        for (; step_ < end; ++step_) {
          uint32_t starts[Strips];
#pragma unroll
          for (int strip = 0; strip < Strips; ++strip) starts[strip] = x + rows[strip];
          const StepValues values{{read_words(ring_.current()), read_words(ring_.current() + 512)}};
          multiply_slabs<X, 0, 2>(sums, starts, values);
          // Between products, where it costs nothing: the next step's rows.
          ring_.template wait<1>();
          ring_.advance(Strips * slots_of<X>);
          read_rows<X>(rows, from_lane, chunk);
          multiply_slabs<X, 2, Tokens / 16>(sums, starts, values);
        }
        feed_.release();
      }
      tile_ends_ = later_ends;
    }
  }

  template <DType X, int Begin, int End, int Strips>
  static SIEVELET_DEVICE void multiply_slabs(uint32_t (&sums)[Tokens],
                                             const uint32_t (&starts)[Strips],
                                             const StepValues& values) {
#pragma unroll
    for (int slab = Begin; slab < End; ++slab) {
      const int along = slab * 16 * size_of(X);
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        uint32_t tokens[4];
        load_matrices_transposed(tokens,
                                 (starts[strip] ^ along % 128) + along / 128 * bands::half_bytes);
        if constexpr (is_byte(X)) separate_token_pairs(tokens);
#pragma unroll
        for (int eighth = strip * 4 / Strips; eighth < (strip + 1) * 4 / Strips; ++eighth) {
          values.multiply<X>(eighth, sums + slab * 16 + eighth * 4, tokens);
        }
      }
    }
  }

  const Product& product_;
  const Program& program_;
  Feed& feed_;
  const uint32_t memory_;
  const int warp_;
  StepRing ring_;
  const uint32_t* offsets_ = nullptr;
  int depth_tiles_ = 0;
  uint32_t step_ = 0;
  uint32_t tile_ends_ = 0;
};

}  // namespace sievelet::cuda

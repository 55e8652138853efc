// What the band kernels share. A block holds dense tiles of x in shared memory, and each warp
// multiplies its 32 features by them, gathering the rows that its steps name with `ldmatrix.trans`.
#pragma once

#include "cuda/sparse/band_epilogue.cuh"
#include "cuda/sparse/band_step.cuh"

namespace sievelet::cuda {

inline constexpr int band_threads = 32 * bands::per_block;

/// Boxes that hold a tile's tokens in one tile of K.
SIEVELET_DEVICE int boxes_across(const Product& product) {
  return product.plan.tile_tokens * element_bytes(product) / 128;
}

/// Calls `launch` with a tile's tokens, and whether the epilogue is fused, as constants.
template <class Launch>
void with_band_variant(const Product& product, const Program& program, Launch launch) {
  const bool narrow = product.plan.tile_tokens == 64;
  if (fuses_epilogue(product, program)) {
    return narrow ? launch.template operator()<64, true>()
                  : launch.template operator()<128, true>();
  }
  narrow ? launch.template operator()<64, false>() : launch.template operator()<128, false>();
}

/// Clears the rows that empty slots read, below each of the boxes that start a stage.
SIEVELET_DEVICE void clear_zero_rows(int stages, int stage_bytes, int boxes) {
  constexpr int chunks = bands::zero_rows * 8;
  for (int i = threadIdx.x; i < stages * chunks; i += blockDim.x) {
    uint8_t* below = shared_memory() + i / chunks * stage_bytes + depth_tile * 128;
#pragma unroll 1
    for (int box = 0; box < boxes; ++box, below += bands::box_bytes) {
      reinterpret_cast<uint4*>(below)[i % chunks] = {};
    }
  }
}

/// The rows of x that a lane names to `ldmatrix` in one step. For 16-bit types that takes two runs
/// of 8 slots by two runs of 8 tokens; for bytes, four runs of 8 slots by 16 tokens.
template <DType X, int Strips>
class StepRows {
 public:
  static constexpr int bytes = bands::row_bytes(X, bands::features / Strips);

  /// What one tile of K takes in a stage.
  static SIEVELET_DEVICE constexpr int tile_bytes(int tokens) {
    return tokens * size_of(X) / 128 * bands::box_bytes;
  }

  /// Where this lane's first byte is among those that name a step's rows.
  static SIEVELET_DEVICE int first_slot() {
    return size_of(X) == 1 ? lane_index() : lane_index() % 8 + lane_index() / 16 * 8;
  }

  /// `x` is where the step's tile of K starts.
  SIEVELET_DEVICE void read(uint32_t first_byte, uint32_t x = 0) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      rows_[strip] = x + swizzled(read_byte(first_byte + strip * slots_of<X>), chunk_);
    }
  }

  /// One step; `x` is its tile's start, unless `read` knew that. `meanwhile` runs between products,
  /// where it costs nothing, and may read the next step's rows.
  template <int Tokens, class Meanwhile>
  SIEVELET_DEVICE void multiply(uint32_t (&acc)[Tokens], uint32_t x, const StepValues& values,
                                Meanwhile meanwhile) const {
    uint32_t starts[Strips];
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) starts[strip] = x + rows_[strip];
#pragma unroll
    for (int slab = 0; slab < Tokens / 16; ++slab) {
      if (slab == 2) meanwhile();
      const int along = slab * 16 * size_of(X);
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        uint32_t tokens[4];
        load_matrices_transposed(tokens,
                                 (starts[strip] ^ along % 128) + along / 128 * bands::box_bytes);
        if constexpr (size_of(X) == 1) separate_token_pairs(tokens);
#pragma unroll
        for (int eighth = strip * 4 / Strips; eighth < (strip + 1) * 4 / Strips; ++eighth) {
          values.multiply<X>(eighth, acc + slab * 16 + eighth * 4, tokens);
        }
      }
    }
  }

 private:
  const int chunk_ = size_of(X) == 1 ? 0 : kept_in_register(lane_index() / 8 % 2);
  uint32_t rows_[Strips];
};

/// Calls `body` with the `StepRows` for this product.
template <int Tokens, class Body>
SIEVELET_DEVICE void with_step_rows(const Product& product, Body body) {
  with_band_shape(product, [&](auto x_type, auto strips) {
    constexpr DType x = decltype(x_type)::value;
    if constexpr (Tokens * size_of(x) >= 128) body(StepRows<x, decltype(strips)::value>());
  });
}

/// `place` counts bands in the weight's order.
SIEVELET_DEVICE int band_feature(const Product& product, int place) {
  return weight_array<int32_t>(product, product.layout.bands().order)[place];
}

}  // namespace sievelet::cuda

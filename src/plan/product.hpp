// What a product kernel is told. Every kernel includes this, so the planner's side lies elsewhere.
#pragma once

#include "weights/layout.hpp"

namespace sievelet {

struct Kernel;

/// Shared memory that every pipelined kernel keeps for its barriers, behind all else.
inline constexpr int barrier_bytes = 512;

struct Plan {
  const Kernel* kernel = nullptr;
  bool finishes_at_once = false;  ///< a sparse warp may stage all of a tile before it stores any
  bool transposes_x = false;      ///< a band kernel reads it token-major
  bool aligns_x = false;          ///< a pass first copies it to rows that start on cache lines
  bool starts_early = true;       ///< while the kernel before it drains
  int tile_tokens = 0;
  int tile_features = 0;
  int splits = 1;   ///< of K, each leaving its sums in the workspace
  int cluster = 1;  ///< blocks that share a tile of x, or split K among themselves
  int warps = 0;    ///< of a block, in the kernels without a pipeline
  int stages = 0;
  int stage_depth = 1;    ///< tiles of K in one stage of a band kernel
  int stage_steps = 0;    ///< the steps that such a stage has room for
  int staging_bytes = 0;  ///< where each warp of a sparse kernel rearranges its sums
  int shared_bytes = 0;
  int pace = 0;  ///< clocks in which memory can give every block a stage's weights
  int token_tiles = 0;
  int feature_tiles = 0;  ///< whole pairs, where blocks work in pairs
  int64_t tiles = 0;      ///< with splits and the batch
  int64_t blocks = 0;
  double microseconds = 0;  ///< predicted
};

/// A batch of matrices as the product kernels read them: on a GPU, rows start at multiples of 16
/// bytes. Dense kernels take `[tokens, K]`, sparse ones `[K, tokens]` unless `Plan::transposes_x`.
struct Activations {
  const uint8_t* data;
  DType dtype;
  int32_t batch;
  int32_t rows;
  int32_t columns;
  int64_t row_bytes;
  int64_t matrix_bytes;
};

/// All that a product kernel is told, beside its `Program`.
struct Product {
  Plan plan;
  Layout layout;
  const uint8_t* weights;
  Activations x;
  int32_t fused_gate;
  bool features_are_columns;
};

}  // namespace sievelet

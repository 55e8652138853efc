#pragma once

#include "cuda/sparse/sparse_tile.cuh"

namespace sievelet::cuda {

/// Keeps the next few steps of a band on their way into shared memory. Addresses are this lane's.
class StepRing {
 public:
  SIEVELET_DEVICE explicit StepRing(uint32_t memory) : first_(memory + lane_index() * 16) {}

  SIEVELET_DEVICE void start(const Product& product, uint32_t begin, uint32_t end) {
    const Layout& layout = product.layout;
    const int row_bytes = bands::row_bytes(product.x.dtype, layout.type.vector);
    const int mine = lane_index() * 16;
    values_ = product.weights + layout.values + size_t{begin} * bands::step_bytes + mine;
    rows_ = product.weights + layout.bands().indices + size_t{begin} * row_bytes + mine;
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

}  // namespace sievelet::cuda

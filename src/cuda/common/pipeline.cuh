// A ring of shared-memory stages between those who load them and those who multiply them.
#pragma once

#include "cuda/common/ptx.cuh"

namespace sievelet::cuda {

/// An mbarrier in shared memory.
struct Barrier {
  uint32_t address;

  SIEVELET_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  SIEVELET_DEVICE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }

  /// Arrives once this thread's `copy_async` calls have landed.
  SIEVELET_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Returns once the phase of this parity is over; for parity 1 that holds from the start.
  SIEVELET_DEVICE void wait(uint32_t parity) const {
#if __CUDA_ARCH__ >= 900
#define SIEVELET_POLL "try_wait"
#else
#define SIEVELET_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred over; again: mbarrier." SIEVELET_POLL
                 ".parity.shared.b64 over, [%0], %1; @!over bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef SIEVELET_POLL
  }
};

/// One party's place in the ring. Each stage has a barrier for "full" and one for "empty".
class Pipeline {
 public:
  /// `barriers` is the address of 16 bytes for each stage.
  SIEVELET_DEVICE Pipeline(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  /// For one thread, before the block synchronises.
  SIEVELET_DEVICE void initialize(int fillers, int readers) const {
    for (int stage = 0; stage < stages_; ++stage) {
      full(stage).initialize(fillers);
      empty(stage).initialize(readers);
    }
  }

  [[nodiscard]] SIEVELET_DEVICE int stage() const { return stage_; }
  [[nodiscard]] SIEVELET_DEVICE Barrier full() const { return full(stage_); }

  /// The "empty" barrier of the stage before this one. Releasing a stage that late means that its
  /// reads have been consumed, so that a refill cannot overtake them.
  [[nodiscard]] SIEVELET_DEVICE Barrier previous_empty() const {
    return empty((stage_ == 0 ? stages_ : stage_) - 1);
  }

  SIEVELET_DEVICE void wait_until_full() const { full().wait(lap_); }
  SIEVELET_DEVICE void wait_until_empty() const { empty(stage_).wait(lap_ ^ 1); }

  /// `count` is at most the number of stages.
  SIEVELET_DEVICE void advance(int count = 1) {
    stage_ += count;
    if (stage_ >= stages_) {
      stage_ -= stages_;
      lap_ ^= 1;
    }
  }

  SIEVELET_DEVICE void skip(int count) {
    lap_ ^= count / stages_ & 1;
    advance(count % stages_);
  }

 private:
  [[nodiscard]] SIEVELET_DEVICE Barrier full(int stage) const { return {barriers_ + 16 * stage}; }
  [[nodiscard]] SIEVELET_DEVICE Barrier empty(int stage) const {
    return {barriers_ + 16 * stage + 8};
  }

  uint32_t barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t lap_ = 0;
};

/// Lets two warpgroups read one pipeline, a tile each in turn. A barrier's parity cannot tell laps
/// apart, so neither may wait for a stage before the other has had all of its own.
struct Turns {
  static constexpr int bytes = 16;
  uint32_t address;

  SIEVELET_DEVICE void initialize(int warps) const {
    barrier(0).initialize(warps);
    barrier(1).initialize(warps);
  }

  /// Turn 0 needs no waiting for.
  SIEVELET_DEVICE void wait_for(int turn) const { barrier(turn).wait((turn - 1) / 2 % 2); }

  SIEVELET_DEVICE void pass_on(int turn) const {
    __syncwarp();
    if (lane_index() == 0) barrier(turn + 1).arrive();
  }

  [[nodiscard]] SIEVELET_DEVICE Barrier barrier(int turn) const { return {address + turn % 2 * 8}; }
};

/// Part `part` of `parts` nearly equal ones of `0 .. count`.
struct Share {
  int begin;
  int end;

  SIEVELET_DEVICE Share(int count, int part, int parts) {
    const int each = count / parts;
    const int spare = count - each * parts;
    begin = part * each + min(part, spare);
    end = begin + each + (part < spare ? 1 : 0);
  }

  [[nodiscard]] SIEVELET_DEVICE int size() const { return end - begin; }
};

}  // namespace sievelet::cuda

#include "core/interruption.hpp"

#include <ctime>
#include <utility>

namespace sievelet {
namespace {

thread_local Interruption* innermost = nullptr;

/// The coarse clock is several times cheaper to read than `steady_clock`.
int64_t milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

Interruption::Interruption(bool (*should_stop)())
    : should_stop_(should_stop), outer_(std::exchange(innermost, this)), owner_(&innermost) {}

Interruption::~Interruption() { innermost = outer_; }

Interruption* Interruption::current() { return innermost; }

Interruption::Worker::Worker(Interruption* call) : outer_(std::exchange(innermost, call)) {}

Interruption::Worker::~Worker() { innermost = outer_; }

void check_interruption() {
  constexpr int64_t period_ms = 100;
  Interruption* call = innermost;
  if (call == nullptr) return;
  if (call->stopped_.load(std::memory_order_relaxed)) throw Interrupted();
  if (call->owner_ != &innermost) return;
  const int64_t now = milliseconds();
  if (now < call->next_ms_) return;
  // The first check only starts the clock, so that short calls never ask.
  if (std::exchange(call->next_ms_, now + period_ms) == 0 || !call->should_stop_()) return;
  call->stopped_.store(true, std::memory_order_relaxed);
  throw Interrupted();
}

}  // namespace sievelet

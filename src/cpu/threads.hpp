#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "core/numbers.hpp"

namespace sievelet::cpu {

/// A product promises to take at most 512 KB of stack, and its epilogue needs the rest.
inline constexpr size_t most_task_bytes = 440 << 10;

/// What `set_num_threads` was given, or else OpenMP's own number.
int thread_limit();

/// The threads worth waking for this many vector instructions' worth of work.
inline int threads_for(double work) {
  constexpr double least_share = 10'000;
  return static_cast<int>(std::clamp<double>(work / least_share, 1, thread_limit()));
}

/// Calls `task` with each index below `count`. Tasks must not throw.
///
/// A few tasks are dealt out in runs, so that neighbouring results stay with one core, and a
/// repeated call finds its share of the weights in its own cache. Many go to whichever is free.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  alignas(64) std::atomic<int64_t> taken = 0;
  // A smaller team would make libgomp end its other threads, and start them again for the next.
#pragma omp parallel num_threads(thread_limit()) firstprivate(count, threads)
  {
    const int64_t team = std::min(threads, omp_get_num_threads());
    const int64_t own = omp_get_thread_num();
    const bool deals = count <= 8 * team;
    const int64_t end = own >= team ? 0 : deals ? ceil_div(count * (own + 1), team) : count;
    for (int64_t index = deals ? ceil_div(count * own, team) : own; index < end;
         index = deals ? index + 1 : team + taken++) {
      task(index);
    }
  }
}

}  // namespace sievelet::cpu

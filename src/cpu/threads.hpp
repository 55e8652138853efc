#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "core/numbers.hpp"

namespace sievelet::cpu {

/// What `set_num_threads` was given, or else OpenMP's own number.
int thread_limit();

/// The threads worth waking for this many vector instructions' worth of work.
inline int threads_for(double work) {
  constexpr double least_share = 10'000;
  return static_cast<int>(std::clamp<double>(work / least_share, 1, thread_limit()));
}

/// Calls `task` with each index below `count`. Tasks must not throw.
///
/// A thread starts with the task of its own number, so that in a repeated small call it finds its
/// share of the weights in its own cache. The rest go to whichever thread is free.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<int64_t> taken = 0;
#pragma omp parallel num_threads(threads)
  for (int64_t index = omp_get_thread_num(); index < count;
       index = omp_get_num_threads() + taken++) {
    task(index);
  }
}

}  // namespace sievelet::cpu

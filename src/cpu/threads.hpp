#pragma once

#include <algorithm>

#include "core/numbers.hpp"

namespace sievelet::cpu {

/// What `set_num_threads` was given, or else OpenMP's own number.
int thread_limit();

/// The threads worth waking for this many vector instructions' worth of work.
inline int threads_for(double work) {
  constexpr double least_share = 30'000;
  return static_cast<int>(std::clamp<double>(work / least_share, 1, thread_limit()));
}

/// Calls `task` with each index below `count`. Tasks must not throw.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (threads == 1 || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace sievelet::cpu

#pragma once

#include <algorithm>

#include "core/interruption.hpp"
#include "core/numbers.hpp"

namespace sievelet::cpu {

/// A product promises to take at most 512 KB of stack, and its epilogue needs the rest.
inline constexpr size_t most_task_bytes = 440 << 10;

/// What `set_num_threads` was given, or else OpenMP's own number.
int thread_limit();

/// The threads worth waking for this many vector instructions' worth of work.
int threads_for(double work);

/// Whether one task may take longer than a user would wait for Ctrl-C. Such tasks must call
/// `check_interruption` themselves.
enum class Tasks : bool { brief, lengthy };

/// `parallel_for` with more than one thread.
void run_on_team(int64_t count, int threads, Tasks tasks, void (*call)(const void*, int64_t),
                 const void* task);

/// Calls `task` with each index below `count`. Tasks may throw nothing but `Interrupted`.
///
/// A few tasks are dealt out in runs, so that neighbouring results stay with one core, and a
/// repeated call finds its share of the weights in its own cache. Many go to whichever is free.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task, Tasks tasks = Tasks::brief) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) {
      check_interruption();
      task(index);
    }
    return;
  }
  const auto call = [](const void* erased, int64_t index) {
    (*static_cast<const Task*>(erased))(index);
  };
  run_on_team(count, threads, tasks, call, &task);
}

}  // namespace sievelet::cpu

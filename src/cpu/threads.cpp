// How many threads a call takes, and running its tasks on OpenMP's team.
#include "cpu/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "core/errors.hpp"
#include "sievelet/device.hpp"

namespace sievelet {
namespace {

std::atomic<int> chosen_threads = 0;

/// `fork` copies libgomp's record of the calling thread's pool but not its threads, and the child's
/// next team would wait for them for ever. Any library in the process may have started that pool.
thread_local bool has_lost_pool = false;
[[maybe_unused]] const int watches_forks =
    pthread_atfork(nullptr, nullptr, [] { has_lost_pool = true; });

/// The tasks of one `parallel_for`, as a team shares them out.
struct Loop {
  int64_t count;
  int threads;
  cpu::Tasks tasks;
  void (*call)(const void*, int64_t);
  const void* task;
  Interruption* interruption = Interruption::current();
  alignas(64) std::atomic<int64_t> taken = 0;
  std::atomic<int> finished = 0;
  std::atomic<bool> interrupted = false;

  void run(int team_size) {
#pragma omp parallel num_threads(team_size)
    {
      const int team = std::min(threads, omp_get_num_threads());
      const int own = omp_get_thread_num();
      try {
        if (own < team) run_share(own, team);
      } catch (const Interrupted&) {
        interrupted = true;
      }
    }
  }

  void run_share(int64_t own, int64_t team) {
    const Interruption::Worker worker(interruption);
    const bool deals = count <= 8 * team;
    const int64_t end = deals ? ceil_div(count * (own + 1), team) : count;
    for (int64_t index = deals ? ceil_div(count * own, team) : own; index < end;
         index = deals ? index + 1 : team + taken++) {
      check_interruption();
      call(task, index);
    }
    if (tasks == cpu::Tasks::brief || interruption == nullptr) return;
    ++finished;
    if (own == 0) watch_until_finished(team);
  }

  /// Only the calling thread can learn of an interruption, and it could not in OpenMP's barrier.
  void watch_until_finished(int64_t team) const {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    while (finished < team) {
      check_interruption();
      const bool is_long = std::chrono::steady_clock::now() - start > 5ms;
      is_long ? std::this_thread::sleep_for(100us) : std::this_thread::yield();
    }
  }
};

}  // namespace

void set_num_threads(int threads) {
  constexpr int most = 1024;
  if (threads < 1 || threads > most) fail("threads is ", threads, "; expected 1 to ", most);
  chosen_threads = threads;
}

int cpu::thread_limit() {
  return chosen_threads > 0 ? chosen_threads.load() : omp_get_max_threads();
}

int cpu::threads_for(double work) {
  // Starting a thread takes some thirty times as long as waking one.
  const double least_share = has_lost_pool ? 300'000 : 10'000;
  return static_cast<int>(std::clamp<double>(work / least_share, 1, thread_limit()));
}

void cpu::run_on_team(int64_t count, int threads, Tasks tasks, void (*call)(const void*, int64_t),
                      const void* task) {
  Loop loop{count, threads, tasks, call, task};
  if (has_lost_pool) {
    // A nested team gets new threads instead of the pool's.
#pragma omp parallel num_threads(1)
    loop.run(threads);
  } else {
    // A smaller team would make libgomp end its other threads, and start them again for the next.
    loop.run(thread_limit());
  }
  if (loop.interrupted) throw Interrupted();
}

}  // namespace sievelet

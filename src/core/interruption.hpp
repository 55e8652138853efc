// Stopping a long call on the CPU, as Ctrl-C in Python asks.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

namespace sievelet {

/// Unwinds a call that is to stop. Its results are then undefined.
struct Interrupted : std::exception {};

/// While it lives, this thread's calls ask `should_stop` about ten times a second.
class Interruption {
 public:
  explicit Interruption(bool (*should_stop)());
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  /// This thread's, or null.
  static Interruption* current();

  /// Lets a worker thread see the interruption of the call that it works for, which may be null.
  class Worker {
   public:
    explicit Worker(Interruption* call);
    ~Worker();
    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;

   private:
    Interruption* outer_;
  };

 private:
  friend void check_interruption();

  bool (*should_stop_)();
  Interruption* outer_;
  Interruption* const* owner_;  ///< tells the calling thread, which alone asks, from its workers
  std::int64_t next_ms_ = 0;
  std::atomic<bool> stopped_ = false;
};

/// Throws `Interrupted` if the call is to stop. It takes a few nanoseconds.
void check_interruption();

}  // namespace sievelet

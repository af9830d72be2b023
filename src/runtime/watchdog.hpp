#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "collective/monitor.hpp"
#include "facts/facts.hpp"

namespace distinit::detail {

enum class Phase { gpu_driver, mpi_init, exchange, apply };

/// Ends the process if start-up outlasts `timeout`. It needs a thread, since MPI_Init and a stuck
/// GPU driver cannot be polled or interrupted.
class Watchdog {
 public:
  Watchdog(Seconds timeout, const RankFacts& facts, Phase phase);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void enter(Phase phase) { phase_ = phase; }

 private:
  void watch();
  /// Returns false at once when start-up is over.
  [[nodiscard]] bool sleep_until(Seconds since_start);

  Seconds timeout_;
  LauncherFacts launcher_;
  std::string host_;
  Clock::time_point start_ = Clock::now();
  RunningClock clock_{start_};
  std::atomic<Phase> phase_;
  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_over_ = false;
  std::thread thread_;
};

}  // namespace distinit::detail

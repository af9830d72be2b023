#pragma once

#include <condition_variable>
#include <distinit/options.hpp>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "support/clock.hpp"

namespace distinit::detail {

/// A thread that keeps the time for a call that can be neither polled nor interrupted, such as
/// MPI_Init. It runs `watch`, which sleeps until the deadline and then ends the process. Destroying
/// the object wakes it, and so calls the deadline off.
class DeadlineThread {
 public:
  explicit DeadlineThread(const std::function<void(DeadlineThread&)>& watch);
  DeadlineThread(const DeadlineThread&) = delete;
  DeadlineThread& operator=(const DeadlineThread&) = delete;
  ~DeadlineThread();

  /// For `watch`. Returns false at once when the deadline has been called off.
  [[nodiscard]] bool sleep_until(Seconds since_start);

 private:
  Clock::time_point start_ = Clock::now();
  RunningClock clock_{start_};
  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_called_off_ = false;
  std::thread thread_;
};

/// Logs `error` unless it is empty, and exits with status 1 without ending MPI. It does so even if
/// the log handler or stderr is stuck too.
[[noreturn]] void end_stuck_process(const std::string& error);

}  // namespace distinit::detail

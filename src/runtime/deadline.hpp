#pragma once

#include <distinit/options.hpp>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include "support/clock.hpp"

namespace distinit::detail {

/// Enforces a deadline on a call that can be neither polled nor interrupted, such as MPI_Init. A
/// separate thread runs `watch`, which sleeps until the deadline and then ends the process. Destroy
/// this object when the call has returned, which cancels the deadline. Time in which the process is
/// suspended does not count.
class DeadlineThread {
 public:
  explicit DeadlineThread(const std::function<void(DeadlineThread&)>& watch);
  DeadlineThread(const DeadlineThread&) = delete;
  DeadlineThread& operator=(const DeadlineThread&) = delete;
  ~DeadlineThread();

  /// Called by `watch`. Returns true when the time has come, or false as soon as the deadline is
  /// cancelled.
  [[nodiscard]] bool sleep_until(Seconds since_start);

 private:
  Clock::time_point start_ = Clock::now();
  RunningClock clock_{start_};
  std::promise<void> cancel_;
  std::future<void> cancelled_ = cancel_.get_future();
  std::thread thread_;
};

/// Logs `error` unless it is empty, and exits with status 1 without ending MPI. It does so even if
/// the log handler or stderr is stuck too.
[[noreturn]] void end_stuck_process(const std::string& error);

}  // namespace distinit::detail

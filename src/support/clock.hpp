#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace distinit::detail {

using Clock = std::chrono::steady_clock;

/// Leaves out the time in which this process was stopped, as by a scheduler or a debugger, so that
/// a job that is resumed does not find its deadlines passed. Read it more often than
/// `longest_step`.
class RunningClock {
 public:
  static constexpr Clock::duration longest_step = std::chrono::milliseconds(500);

  explicit RunningClock(Clock::time_point start) : last_reading_(start), now_(start) {}

  [[nodiscard]] Clock::time_point now() {
    const Clock::time_point before = std::exchange(last_reading_, Clock::now());
    return now_ += std::min(last_reading_ - before, longest_step);
  }

 private:
  Clock::time_point last_reading_;
  Clock::time_point now_;
};

}  // namespace distinit::detail

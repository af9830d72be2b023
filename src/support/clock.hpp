#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace distinit::detail {

using Clock = std::chrono::steady_clock;

/// A clock that does not count the time in which this process was suspended, as by a scheduler or a
/// debugger. A resumed job therefore does not find its deadlines passed. The clock advances by at
/// most `longest_step` between two readings, so read it more often than that.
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

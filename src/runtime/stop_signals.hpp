#pragma once

#include <unistd.h>

#include <string_view>
#include <vector>

namespace distinit::detail {

/// The exit status of a job that has saved at a signal and is not finished. It is `EX_TEMPFAIL`.
inline constexpr int unfinished_status = 75;

/// Catches the signals of a `stop_signals` list while it exists. Such a signal does not end the
/// process. It only makes `should_stop` return true, so that the job can save at the end of a step.
class StopSignals {
 public:
  /// `rank` is the rank's process id. A worker process passes the id of the rank that it works for.
  explicit StopSignals(std::string_view list, pid_t rank = getpid());
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

 private:
  std::vector<int> taken_;
};

/// Whether such a signal has reached this process. Does not communicate.
[[nodiscard]] bool has_caught_stop_signal() noexcept;

}  // namespace distinit::detail

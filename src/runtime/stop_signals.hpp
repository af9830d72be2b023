#pragma once

#include <unistd.h>

#include <string_view>
#include <vector>

namespace distinit::detail {

/// The exit status of a job that has saved at a signal and is not finished. It is `EX_TEMPFAIL`.
inline constexpr int unfinished_status = 75;

/// While it lives, the signals of a `stop_signals` list only make `should_stop` true.
class StopSignals {
 public:
  /// In a worker, `rank` is the process that it works for.
  explicit StopSignals(std::string_view list, pid_t rank = getpid());
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

 private:
  std::vector<int> taken_;
};

}  // namespace distinit::detail

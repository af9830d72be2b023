#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "collective/activity.hpp"
#include "transport/host_map.hpp"

namespace distinit::detail {

/// Finds the ranks that keep the others waiting at every step. Such a rank waits less in
/// collectives than the median rank does. It is reported once, when that difference has been large
/// in two consecutive periods.
class StragglerDetector {
 public:
  /// Takes every rank's waiting time in the latest period. Returns a warning if it finds a new
  /// straggler.
  [[nodiscard]] std::optional<std::string> add_period(std::span<const Waits> by_rank,
                                                      const HostMap& host_map);

 private:
  /// The ranks that were slow in the previous period, each with the time that the median rank lost
  /// to it.
  std::map<int, Clock::duration> suspects_;
  Clock::duration last_period_{};
  std::set<int> reported_;
};

}  // namespace distinit::detail

#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "collective/activity.hpp"
#include "transport/roster.hpp"

namespace distinit::detail {

/// Finds the ranks that keep the others waiting: they are the ones that do not wait.
class Stragglers {
 public:
  /// Takes every rank's waits in the next period. Returns a warning if a rank has stood out in this
  /// period and the one before, for the first time.
  [[nodiscard]] std::optional<std::string> judge(std::span<const Waits> by_rank,
                                                 const Roster& roster);

 private:
  /// By rank: the time that a usual rank has lost to it in the last period.
  std::map<int, Clock::duration> suspects_;
  Clock::duration last_period_{};
  std::set<int> named_;
};

}  // namespace distinit::detail

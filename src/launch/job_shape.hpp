#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/hosts.hpp"
#include "launch/mpirun.hpp"

namespace distinit::cli {

/// How many ranks a job should have, and on which hosts.
struct JobShape {
  std::optional<int> ranks{};
  std::optional<int> ranks_per_host{};
  /// If empty, this machine or the scheduler's allocation.
  std::vector<HostSlots> hosts{};
};

/// The launcher's flags that start those ranks, and pass `environment` on to them. Throws an input
/// error if the counts are missing or do not fit.
[[nodiscard]] std::vector<std::string> flags_for_job(const JobShape& shape, Mpirun kind,
                                                     const detail::Environment& environment);

}  // namespace distinit::cli

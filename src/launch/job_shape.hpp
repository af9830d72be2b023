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

/// Whether this process runs within a scheduler's job, whose hosts the launcher finds itself.
[[nodiscard]] bool is_in_allocation(const detail::Environment& environment);

/// The shape's hosts, each with `slots` set. Those without a count share the remaining ranks
/// evenly.
[[nodiscard]] std::vector<HostSlots> counted_hosts(const JobShape& shape);
/// The hosts that get ranks, each with `slots` set to its number of ranks. They are filled in
/// order.
[[nodiscard]] std::vector<HostSlots> filled_hosts(const JobShape& shape);

/// The launcher's flags that start those ranks, and pass `environment` on to them. Throws an input
/// error if the counts are missing or do not fit.
[[nodiscard]] std::vector<std::string> flags_for_job(const JobShape& shape, Mpirun kind,
                                                     const detail::Environment& environment);

}  // namespace distinit::cli

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "facts/facts.hpp"

// Reads the CPU quotas that containers and schedulers impose. They limit a rank's thread count.

namespace distinit::detail {

/// Returns the folders of this process's CPU cgroup and its visible ancestors, innermost first. The
/// arguments are the contents of /proc/self/cgroup and /proc/self/mountinfo.
[[nodiscard]] std::vector<std::string> cpu_cgroup_folders(std::string_view cgroups,
                                                          std::string_view mounts);

/// Converts "QUOTA PERIOD" to a number of CPUs. Returns nothing if there is no limit.
[[nodiscard]] std::optional<double> parse_cpu_quota(std::string_view text);

/// Returns the quotas on this process, under cgroup v1 or v2. Tests pass a `root` to prefix every
/// path.
[[nodiscard]] std::vector<CpuQuota> read_cpu_quotas(const std::string& root = "");

}  // namespace distinit::detail

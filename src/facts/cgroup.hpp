#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "facts/facts.hpp"

namespace distinit::detail {

/// The folders of this process's CPU cgroup and its visible ancestors, innermost first, from the
/// texts of /proc/self/cgroup and /proc/self/mountinfo.
[[nodiscard]] std::vector<std::string> cpu_cgroup_folders(std::string_view cgroups,
                                                          std::string_view mounts);

/// "QUOTA PERIOD" as a number of CPUs; nothing if there is no limit.
[[nodiscard]] std::optional<double> parse_cpu_quota(std::string_view text);

/// The quotas on this process, under cgroup v1 or v2. `root` goes before every path.
[[nodiscard]] std::vector<CpuQuota> read_cpu_quotas(const std::string& root = "");

}  // namespace distinit::detail

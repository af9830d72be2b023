#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/plan.hpp"
#include "transport/host_map.hpp"

// Prints the GPUs, CPUs, threads and seed of each rank, for `info` and `plan`.

namespace distinit::cli {

/// The version of the JSON document, which is also the file of saved facts.
inline constexpr int placement_format = 1;

using detail::Placement;

[[nodiscard]] std::string placement_json(const Placement& placement);

[[nodiscard]] std::string placement_table(const Placement& placement);

[[nodiscard]] detail::HostMap host_map_of(const Placement& placement);

/// Rows of cells as aligned columns. A row's last cell may run on past its column.
[[nodiscard]] std::string aligned(std::span<const std::vector<std::string>> rows);

}  // namespace distinit::cli

#pragma once

#include <string>

#include "plan/plan.hpp"

namespace distinit::cli {

/// The text that `distinit plan` prints: each host as a tree of NUMA nodes, GPUs and ranks, and
/// then the reason for each choice.
[[nodiscard]] std::string placement_picture(const detail::Placement& placement);

}  // namespace distinit::cli

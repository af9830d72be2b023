#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/plan.hpp"
#include "support/environment.hpp"

// The variables that `exec` gives its program.

namespace distinit::cli {

/// The variables for the rank's devices, threads, memory and seeds. The values in `inherited` are
/// kept, except that the device list is replaced, and XLA_FLAGS and LD_PRELOAD may be extended.
/// Without a master seed, neither it nor the rank's seed is set.
[[nodiscard]] detail::Environment exports_for(const detail::RankFacts& facts,
                                              const detail::RankPlan& plan,
                                              const detail::Environment& inherited,
                                              detail::Findings& findings);

/// The options that were given, for a `dist_init()` in the program.
[[nodiscard]] detail::Environment option_exports(const detail::Settings& settings);

/// LOCAL_RANK, and the device list that it counts in. `gpus_by_local_rank` holds UUIDs.
[[nodiscard]] detail::Environment torch_device_exports(
    const detail::GpuFacts& facts, std::span<const std::vector<std::string>> gpus_by_local_rank,
    int local_rank);

}  // namespace distinit::cli

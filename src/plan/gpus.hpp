#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/plan.hpp"

namespace distinit::detail {

/// Fills each plan's `gpu`, and adds to its findings.
void plan_gpus(std::span<const RankFacts> ranks, std::span<const Options> options,
               std::span<RankPlan> plans);

/// CUDA_VISIBLE_DEVICES for a rank before MPI_Init, if it can be known without the other ranks.
/// Some MPIs start CUDA inside MPI_Init, which freezes the variable.
[[nodiscard]] std::optional<std::string> early_visible_devices(const LauncherFacts& launcher,
                                                               const GpuFacts& facts,
                                                               const Options& options);

}  // namespace distinit::detail

#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/plan.hpp"

namespace distinit::detail {

/// Assigns a machine's GPUs to its ranks, and adds any problems to their plans' findings. The
/// arguments are indexed alike.
void plan_gpus(std::span<const RankFacts> ranks, std::span<const Options> options,
               std::span<RankPlan> plans);

/// Returns a rank's CUDA_VISIBLE_DEVICES if it can be known without the other ranks. It is set
/// before MPI_Init, because some MPIs start CUDA there, after which CUDA ignores the variable.
[[nodiscard]] std::optional<std::string> early_visible_devices(const LauncherFacts& launcher,
                                                               const GpuFacts& facts,
                                                               const Options& options);

}  // namespace distinit::detail

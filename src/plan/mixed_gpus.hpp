#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/gpu_pool.hpp"

namespace distinit::detail {

/// Returns a warning if a rank's `own` GPUs differ in kind from a GPU in its `pool`, or from one
/// `assigned` to any rank of the machine. A much smaller GPU causes no warning for this rank.
[[nodiscard]] std::optional<std::string> mixed_gpus_warning(std::span<const VisibleGpu> own,
                                                            const GpuPool& pool,
                                                            const GpuPool& assigned,
                                                            const GpuFacts& facts);

}  // namespace distinit::detail

#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/gpu_pool.hpp"

namespace distinit::detail {

/// A warning if one of a rank's `own` GPUs is of another kind than one of its `pool`, or than one
/// of those `assigned` to the machine's ranks. Another GPU that is much smaller causes no warning.
[[nodiscard]] std::optional<std::string> mixed_gpus_warning(std::span<const VisibleGpu> own,
                                                            const GpuPool& pool,
                                                            const GpuPool& assigned,
                                                            const GpuFacts& facts);

}  // namespace distinit::detail

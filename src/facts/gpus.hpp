#pragma once

#include "facts/facts.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

inline constexpr const char* visible_devices_variable = "CUDA_VISIBLE_DEVICES";

/// Lists the GPUs through NVML, which does not start CUDA. Only if NVML is broken and
/// CUDA_VISIBLE_DEVICES is unset does this start CUDA, to count them. Without `ask_driver`, it
/// reads only the environment.
[[nodiscard]] GpuFacts read_gpu_facts(const Environment& environment, bool ask_driver);

}  // namespace distinit::detail

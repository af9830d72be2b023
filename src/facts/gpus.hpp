#pragma once

#include "facts/facts.hpp"
#include "support/environment.hpp"

namespace distinit::detail {

inline constexpr const char* visible_devices_variable = "CUDA_VISIBLE_DEVICES";

/// Asks NVML, which does not start CUDA. Without `ask_driver`, only the variables are read.
[[nodiscard]] GpuFacts read_gpu_facts(const Environment& environment, bool ask_driver);

}  // namespace distinit::detail

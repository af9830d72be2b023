#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "options/values.hpp"
#include "plan/visible_devices.hpp"
#include "support/findings.hpp"

namespace distinit::detail {

/// The GPUs that one rank may be given, best first.
using GpuPool = std::vector<VisibleGpu>;

/// The GPUs' free memory. All ranks of a machine are planned with one reading, so that they agree
/// on which GPU is the emptiest.
struct MemoryReading {
  std::map<std::string, std::uint64_t> free_bytes{};  ///< By UUID.
  std::uint32_t tie_breaker = 0;
};

/// Returns the rank's visible GPUs, filtered and ordered by `request`, the option `gpus`.
[[nodiscard]] GpuPool gpu_pool(const GpuFacts& facts, const GpuRequest& request,
                               const MemoryReading& reading, Findings& findings);

}  // namespace distinit::detail

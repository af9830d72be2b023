#pragma once

#include <span>

#include "support/findings.hpp"

namespace distinit::detail {

/// Moves every thread of this process to the hardware threads `cpus`, which are ascending. Returns
/// false, with a warning, if the system refuses.
bool bind_all_threads(std::span<const int> cpus, Findings& findings);

}  // namespace distinit::detail

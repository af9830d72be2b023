#pragma once

#include <span>

#include "support/findings.hpp"

namespace distinit::detail {

/// Moves every thread of this process to the hardware threads `cpus`, which are ascending. Returns
/// false, with a warning, if the system refuses.
bool bind_all_threads(std::span<const int> cpus, Findings& findings);

/// Call this after `bind_all_threads`. An OpenMP runtime may remember the old mask, and give it to
/// new threads. This keeps its `threads` on `cpus` too, or warns that it cannot.
void bind_openmp(std::span<const int> cpus, int threads, Findings& findings);

}  // namespace distinit::detail

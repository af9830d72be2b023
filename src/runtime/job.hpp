#pragma once

// Contract only; the implementation lands with the runtime.

#include <distinit/context.hpp>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "collective/channel.hpp"

namespace distinit::detail {

[[nodiscard]] Channel& channel_of(const Context& dist);

/// Has `step` run when the job ends, last added first, while MPI still works. With `together`, all
/// ranks run it and it may make collective calls; without, the job has failed and it must not.
void at_teardown(const Context& dist, std::function<void(bool together)> step);

}  // namespace distinit::detail

#pragma once

#include <distinit/context.hpp>
#include <functional>

#include "collective/call.hpp"
#include "cuda/gpu_inventory.hpp"

namespace distinit::detail::cuda {

/// Collective. Enters `call` after `prepare`. If that throws an `Error` anywhere, all ranks throw.
void enter_after(const Group& group, Call call, const std::function<void()>& prepare);

/// The job's inventory, the same on every rank. Collective until it has once succeeded.
[[nodiscard]] const GpuInventory& inventory_of(const Context& dist);

}  // namespace distinit::detail::cuda

#pragma once

#include <distinit/context.hpp>
#include <functional>

#include "collective/call.hpp"
#include "cuda/census.hpp"

namespace distinit::detail::cuda {

/// Collective. Enters `call` after `prepare`. If that throws an `Error` anywhere, all ranks throw.
void enter_after(const Context& dist, Call call, const std::function<void()>& prepare);

/// The job's census, the same on every rank. Collective until it has once succeeded.
[[nodiscard]] const Census& census_of(const Context& dist);

}  // namespace distinit::detail::cuda

#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <string>

namespace distinit::test {

/// Collective. All ranks derive one plan from `seed`: some nested splits, and then `operations`
/// trials on those groups, the world, `local()` and `cross()`. Each rank starts the asynchronous
/// ones of different groups in its own order, and waits in another. Returns a line for each thing
/// that went wrong.
[[nodiscard]] std::string run_random_plan(const Context& dist, std::uint64_t seed, int operations);

}  // namespace distinit::test

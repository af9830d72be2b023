#pragma once

#include <distinit/context.hpp>

#include "support/environment.hpp"

namespace distinit::cli {

/// Collective. The variables that torchrun would set for this rank, and the network interface for
/// Gloo if Gloo needs to be told one.
[[nodiscard]] detail::Environment torch_exports(const Context& dist,
                                                const detail::Environment& inherited);

}  // namespace distinit::cli

#pragma once

#include <distinit/context.hpp>

#include "support/environment.hpp"

namespace distinit::cli {

/// Collective. What torchrun would set, and the interface for Gloo if it needs one.
[[nodiscard]] detail::Environment torch_exports(const Context& dist,
                                                const detail::Environment& inherited);

}  // namespace distinit::cli

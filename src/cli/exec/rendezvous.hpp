#pragma once

#include <distinit/context.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "facts/environment.hpp"

namespace distinit::cli {

/// Collective. What torchrun would set for `env://`.
[[nodiscard]] detail::Environment torch_exports(const Context& dist,
                                                const detail::Environment& inherited);

/// The address of the first host that the others are likeliest to reach, out of each host's
/// `network_addresses()`. `named` are those that its name stands for, which come first.
[[nodiscard]] std::optional<std::string> reachable_address(
    std::span<const std::vector<std::string>> by_host, std::span<const std::string> named);

}  // namespace distinit::cli

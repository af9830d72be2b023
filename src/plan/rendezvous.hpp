#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

// Which addresses PyTorch's store and Gloo should use on a job's hosts.

namespace distinit::detail {

struct HostNetwork {
  /// As `network_addresses()` gives them.
  std::vector<std::string> addresses{};
  /// As `own_name_addresses()` gives them.
  std::vector<std::string> named{};
};

/// The address of the first host that the others are likeliest to reach.
[[nodiscard]] std::optional<std::string> reachable_address(std::span<const HostNetwork> hosts);

/// Gloo listens on the first address of the host's name, or else on loopback. If no other host
/// could connect to that, this says why, as in "resolves to 127.0.1.1".
[[nodiscard]] std::optional<std::string> host_name_problem(const HostNetwork& host);

/// The interface of `host` that is likeliest to reach the `first` host at its `address`.
[[nodiscard]] std::optional<std::string> interface_towards(const HostNetwork& host,
                                                           const HostNetwork& first,
                                                           const std::string& address);

}  // namespace distinit::detail

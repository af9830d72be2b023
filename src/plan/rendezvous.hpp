#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

// Chooses the addresses that PyTorch's TCP store and Gloo should use on a job's hosts.

namespace distinit::detail {

struct HostNetwork {
  /// Each interface with its address, such as "eth0 10.0.0.2".
  std::vector<std::string> addresses{};
  /// The addresses that the host's name resolves to.
  std::vector<std::string> named{};
};

/// Returns the address of the first host that the other hosts are most likely to reach.
[[nodiscard]] std::optional<std::string> reachable_address(std::span<const HostNetwork> hosts);

/// Gloo listens on the first address of the host's name, or else on loopback. If other hosts could
/// not connect to that address, this returns why, such as "resolves to 127.0.1.1".
[[nodiscard]] std::optional<std::string> host_name_problem(const HostNetwork& host);

/// Returns the interface of `host` that is most likely to reach the `first` host at `address`.
[[nodiscard]] std::optional<std::string> interface_towards(const HostNetwork& host,
                                                           const HostNetwork& first,
                                                           const std::string& address);

}  // namespace distinit::detail

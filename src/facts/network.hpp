#pragma once

#include <span>
#include <string>
#include <vector>

namespace distinit::detail {

/// This host's IPv4 addresses apart from loopback, each as "docker0 172.17.0.1", sorted.
[[nodiscard]] std::vector<std::string> network_addresses();

/// The "docker0" and the "172.17.0.1" of such an entry.
[[nodiscard]] std::string interface_in(const std::string& entry);
[[nodiscard]] std::string address_in(const std::string& entry);

/// Those of this host's addresses that its name resolves to, in the resolver's order. It may ask
/// DNS.
[[nodiscard]] std::vector<std::string> own_name_addresses();

/// Those of `own` that another host has too. MPI tries such an address and reaches itself.
[[nodiscard]] std::vector<std::string> clashing_addresses(std::span<const std::string> own,
                                                          std::span<const std::string> other);

/// Those of `own` on bridges that container tools set up alike on every host.
[[nodiscard]] std::vector<std::string> container_bridges(std::span<const std::string> own);

/// The launcher settings that stop MPI from using these addresses.
[[nodiscard]] std::string how_to_avoid(std::span<const std::string> addresses);

}  // namespace distinit::detail

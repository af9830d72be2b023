#pragma once

#include <span>
#include <string>
#include <vector>

// This host's network addresses. They explain why hosts cannot connect, and choose an address for
// torch.distributed. An "entry" is an interface with its address, such as "docker0 172.17.0.1".

namespace distinit::detail {

/// Returns the sorted entries of this host's IPv4 addresses, without loopback.
[[nodiscard]] std::vector<std::string> network_addresses();

/// These return the two parts of an entry.
[[nodiscard]] std::string interface_in(const std::string& entry);
[[nodiscard]] std::string address_in(const std::string& entry);

/// Returns the addresses of this host that its name resolves to, in the resolver's order. It may
/// ask DNS.
[[nodiscard]] std::vector<std::string> own_name_addresses();

/// Returns the entries of `own` whose address the `other` host has too. When MPI connects to such
/// an address, it reaches its own host.
[[nodiscard]] std::vector<std::string> clashing_addresses(std::span<const std::string> own,
                                                          std::span<const std::string> other);

/// Returns the entries of `own` on container bridges, which often have one address on every host.
[[nodiscard]] std::vector<std::string> container_bridges(std::span<const std::string> own);

/// Returns advice on the launcher settings that keep MPI from using these entries.
[[nodiscard]] std::string how_to_avoid(std::span<const std::string> addresses);

}  // namespace distinit::detail

// Chooses the addresses that PyTorch's TCP store and Gloo should use on a job's hosts. An "entry"
// is an interface with its address, such as "eth0 10.0.0.2".

#include "plan/rendezvous.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "facts/network.hpp"

namespace distinit::detail {
namespace {

int common_prefix_bits(const std::string& a, const std::string& b) {
  return std::countl_zero(ntohl(inet_addr(a.c_str()) ^ inet_addr(b.c_str())));
}

/// Picks an entry of `host` whose address none of the `others` has. It prefers one that the host's
/// name resolves to, then one that is not a container bridge, then the nearest to one of the
/// `targets`.
std::optional<std::string> best_entry(const HostNetwork& host, std::span<const HostNetwork> others,
                                      std::span<const std::string> targets) {
  std::vector<std::string> own = host.addresses;
  for (const HostNetwork& other : others) {
    for (const std::string& entry : clashing_addresses(host.addresses, other.addresses))
      std::erase(own, entry);
  }
  if (own.empty()) return std::nullopt;

  const std::vector<std::string> bridges = container_bridges(own);
  return std::ranges::max(own, {}, [&](const std::string& entry) {
    const std::string address = address_in(entry);
    int closeness = 0;
    for (const std::string& target : targets)
      closeness = std::max(closeness, common_prefix_bits(address, address_in(target)));
    return std::tuple(std::ranges::count(host.named, address) > 0,
                      std::ranges::count(bridges, entry) == 0, closeness);
  });
}

}  // namespace

std::optional<std::string> reachable_address(std::span<const HostNetwork> hosts) {
  const auto entry = best_entry(hosts.front(), hosts.subspan(1), hosts.back().addresses);
  return entry ? std::optional(address_in(*entry)) : std::nullopt;
}

std::optional<std::string> host_name_problem(const HostNetwork& host) {
  if (host.named.empty()) return "resolves to none of its addresses";
  const std::string& address = host.named.front();
  if (!address.starts_with("127.") && address != "::1") return std::nullopt;
  return "resolves to " + address;
}

std::optional<std::string> interface_towards(const HostNetwork& host, const HostNetwork& first,
                                             const std::string& address) {
  const auto entry = best_entry(host, std::span(&first, 1), std::span(&address, 1));
  return entry ? std::optional(interface_in(*entry)) : std::nullopt;
}

}  // namespace distinit::detail

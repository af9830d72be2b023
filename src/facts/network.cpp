// Lists this host's network addresses, and finds those that would keep MPI from connecting hosts.
// An "entry" is an interface with its address, such as "docker0 172.17.0.1".

#include "facts/network.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "facts/processor.hpp"

namespace distinit::detail {
namespace {

bool can_bind(const addrinfo& address) {
  const int probe = socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  const bool is_bound = bind(probe, address.ai_addr, address.ai_addrlen) == 0;
  close(probe);
  return is_bound;
}

}  // namespace

std::string interface_in(const std::string& entry) { return entry.substr(0, entry.find(' ')); }

std::string address_in(const std::string& entry) { return entry.substr(entry.find(' ') + 1); }

std::vector<std::string> network_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  std::vector<std::string> entries;
  for (const ifaddrs* link = first; link != nullptr; link = link->ifa_next) {
    if (link->ifa_addr == nullptr || link->ifa_addr->sa_family != AF_INET) continue;
    if ((link->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    std::array<char, INET_ADDRSTRLEN> text{};
    const auto* const address = reinterpret_cast<const sockaddr_in*>(link->ifa_addr);
    inet_ntop(AF_INET, &address->sin_addr, text.data(), text.size());
    entries.push_back(fmt::format("{} {}", link->ifa_name, text.data()));
  }
  freeifaddrs(first);
  std::ranges::sort(entries);
  return entries;
}

std::vector<std::string> own_name_addresses() {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host_name().c_str(), nullptr, &wanted, &first) != 0) return {};
  std::vector<std::string> addresses;
  for (const addrinfo* found = first; found != nullptr; found = found->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    if (can_bind(*found) && getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(),
                                        nullptr, 0, NI_NUMERICHOST) == 0) {
      addresses.emplace_back(text.data());
    }
  }
  freeaddrinfo(first);
  return addresses;
}

std::vector<std::string> clashing_addresses(std::span<const std::string> own,
                                            std::span<const std::string> other) {
  // If all addresses are equal, the other host is this one under another name.
  if (std::ranges::equal(own, other)) return {};
  std::vector<std::string> clashing;
  std::ranges::copy_if(own, std::back_inserter(clashing), [&](const std::string& entry) {
    return std::ranges::count(other, address_in(entry), address_in) > 0;
  });
  return clashing;
}

std::vector<std::string> container_bridges(std::span<const std::string> own) {
  constexpr std::array prefixes{"docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"};
  std::vector<std::string> bridges;
  std::ranges::copy_if(own, std::back_inserter(bridges), [&](const std::string& entry) {
    return std::ranges::any_of(prefixes,
                               [&](const char* start) { return entry.starts_with(start); });
  });
  return bridges;
}

std::string how_to_avoid(std::span<const std::string> addresses) {
  std::set<std::string> names;
  for (const std::string& entry : addresses) names.insert(interface_in(entry));
  return fmt::format(
      "with Open MPI add --mca btl_tcp_if_exclude lo,{}; with MPICH name the right interface with "
      "-iface",
      fmt::join(names, ","));
}

}  // namespace distinit::detail

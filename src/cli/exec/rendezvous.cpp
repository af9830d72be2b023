#include "cli/exec/rendezvous.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <distinit/collectives.hpp>

#include "cli/exec/exports.hpp"
#include "facts/network.hpp"
#include "runtime/exchange.hpp"
#include "runtime/job.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using Texts = std::vector<std::string>;

/// Collective over `comm`: every rank's list.
std::vector<Texts> all_gather_lists(const Texts& own, MPI_Comm comm) {
  std::vector<Texts> lists;
  for (const auto& text : detail::all_gather_texts(fmt::to_string(fmt::join(own, ",")), comm)) {
    const auto items = detail::split(text, ',');
    lists.push_back(text.empty() ? Texts() : Texts(items.begin(), items.end()));
  }
  return lists;
}

int common_prefix_bits(const std::string& a, const std::string& b) {
  return std::countl_zero(ntohl(inet_addr(a.c_str()) ^ inet_addr(b.c_str())));
}

Texts addresses_named(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_family = AF_INET;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &wanted, &first) != 0) return {};
  Texts addresses;
  for (const addrinfo* found = first; found != nullptr; found = found->ai_next) {
    std::array<char, INET_ADDRSTRLEN> text{};
    const auto* const address = reinterpret_cast<const sockaddr_in*>(found->ai_addr);
    addresses.emplace_back(inet_ntop(AF_INET, &address->sin_addr, text.data(), text.size()));
  }
  freeaddrinfo(first);
  return addresses;
}

/// The socket is left open, so that the port stays ours until exec() closes it.
int reserve_port() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (holder < 0 || bind(holder, generic, length) != 0 ||
      getsockname(holder, generic, &length) != 0) {
    detail::fail(ErrorKind::system, "cannot find a free port ({}); set MASTER_PORT",
                 detail::system_message(errno));
  }
  return ntohs(address.sin_port);
}

/// Collective. Rank 0 settles both, since the user's values may have reached no other rank.
detail::Environment meeting_point(const Context& dist, const detail::Environment& inherited) {
  std::vector<Texts> by_host;
  if (dist.local_rank() == 0) {
    by_host = all_gather_lists(detail::network_addresses(), dist.cross_comm());
  }
  std::string address = detail::variable(inherited, "MASTER_ADDR").value_or("");
  std::string port = detail::variable(inherited, "MASTER_PORT").value_or("");
  on_rank_zero(dist, [&] {
    if (port.empty()) port = std::to_string(reserve_port());
    if (address.empty() && dist.node_count() == 1) address = "127.0.0.1";
    if (!address.empty()) return;
    address = reachable_address(by_host, addresses_named(dist.host())).value_or(dist.host());
  });
  broadcast(dist, address);
  broadcast(dist, port);
  return {{"MASTER_ADDR", detail::variable(inherited, "MASTER_ADDR").value_or(address)},
          {"MASTER_PORT", detail::variable(inherited, "MASTER_PORT").value_or(port)}};
}

}  // namespace

detail::Environment torch_exports(const Context& dist, const detail::Environment& inherited) {
  Texts uuids;
  for (const Gpu& gpu : dist.gpus()) uuids.push_back(gpu.uuid);
  detail::Environment variables = torch_device_exports(
      dist.job().facts.gpu, all_gather_lists(uuids, dist.local_comm()), dist.local_rank());
  variables.merge(meeting_point(dist, inherited));
  variables.insert({{"RANK", std::to_string(dist.rank())},
                    {"WORLD_SIZE", std::to_string(dist.size())},
                    {"LOCAL_WORLD_SIZE", std::to_string(dist.local_size())},
                    {"GROUP_RANK", std::to_string(dist.node_rank())},
                    {"GROUP_WORLD_SIZE", std::to_string(dist.node_count())}});
  return variables;
}

std::optional<std::string> reachable_address(std::span<const Texts> by_host,
                                             std::span<const std::string> named) {
  Texts own = by_host.front();
  const auto drop = [&](const Texts& entries) {
    for (const std::string& entry : entries) std::erase(own, entry);
  };
  for (const Texts& other : by_host.subspan(1)) drop(detail::clashing_addresses(by_host[0], other));
  if (own.empty()) return std::nullopt;

  const Texts bridges = detail::container_bridges(own);
  return detail::address_in(std::ranges::max(own, {}, [&](const std::string& entry) {
    const std::string address = detail::address_in(entry);
    int closeness = 0;
    for (const std::string& other : by_host.back()) {
      closeness = std::max(closeness, common_prefix_bits(address, detail::address_in(other)));
    }
    return std::tuple(std::ranges::count(named, address) > 0,
                      std::ranges::count(bridges, entry) == 0, closeness);
  }));
}

}  // namespace distinit::cli

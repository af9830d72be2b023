// Finds the address and interface by which torch.distributed can connect a job's hosts. Rank 0
// gathers each host's addresses, and broadcasts its choice together with its own addresses.

#include "runtime/rendezvous.hpp"

#include <fmt/format.h>

#include "collective/job.hpp"
#include "facts/network.hpp"
#include "plan/json.hpp"
#include "plan/rendezvous.hpp"
#include "support/log.hpp"

namespace distinit::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HostNetwork, addresses, named)

Rendezvous find_rendezvous(const Context& dist) {
  if (dist.node_count() == 1) return {"127.0.0.1"};
  const HostNetwork own{network_addresses(), own_name_addresses()};

  Channel& channel = channel_of(dist);
  const auto collective = channel.enter({.kind = "init_process_group"});
  std::string bytes;
  if (dist.local_rank() == 0) nlohmann::json::to_cbor(own, bytes);
  std::vector<HostNetwork> hosts;
  for (const std::string& each : channel.gather(bytes)) {
    if (!each.empty()) hosts.push_back(nlohmann::json::from_cbor(each).get<HostNetwork>());
  }
  bytes.clear();
  if (dist.rank() == 0) {
    nlohmann::json::to_cbor(
        nlohmann::json::array({reachable_address(hosts).value_or(dist.host()), own}), bytes);
  }
  channel.broadcast(bytes, /*root=*/0);
  const auto first = nlohmann::json::from_cbor(bytes);

  const auto problem = host_name_problem(own);
  Rendezvous rendezvous{.address = first[0].get<std::string>(), .has_usable_name = !problem};
  if (!problem || variable(read_environment(), gloo_interface_variable)) return rendezvous;
  rendezvous.gloo_interface =
      interface_towards(own, first[1].get<HostNetwork>(), rendezvous.address);
  if (!rendezvous.gloo_interface && dist.local_rank() == 0) {
    log(LogLevel::warn,
        fmt::format("this host's name {}, and it has no IPv4 address of its own, so Gloo cannot "
                    "connect to it; set {} to the interface that leads to the other hosts",
                    *problem, gloo_interface_variable));
  }
  return rendezvous;
}

}  // namespace distinit::detail

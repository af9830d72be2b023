// The collectives by which start-up exchanges settings, facts and plans. One rank of each host
// plans for that host, so no rank needs the facts of the whole job.

#include "runtime/exchange.hpp"

#include <set>

#include "collective/job.hpp"
#include "facts/topology.hpp"
#include "plan/cores.hpp"
#include "plan/json.hpp"
#include "plan/visible_devices.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

/// CBOR, unlike JSON text, carries names and variables that are not UTF-8.
std::string encoded(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

/// Returns hashes of the GPU UUIDs that each host sees. `leaders` has the first rank of each host.
std::vector<std::vector<std::uint64_t>> all_gather_gpus(std::span<const RankFacts> ranks,
                                                        const Comm& leaders) {
  std::set<std::uint64_t> own;
  for (const RankFacts& rank : ranks) {
    for (const VisibleGpu& gpu : visible_gpus(rank.gpu)) {
      if (gpu.is_known) own.insert(hash_of(gpu.device.uuid));
    }
  }
  std::vector<std::vector<std::uint64_t>> by_host;
  for (const std::string& bytes : leaders.all_gather(encoded(own))) {
    by_host.push_back(Json::from_cbor(bytes));
  }
  return by_host;
}

/// MPI may see several hosts in one machine, as with containers. This adds the ranks of all hosts
/// that share a GPU with this one, so that no GPU is assigned twice.
std::vector<RankFacts> with_rest_of_machine(std::vector<RankFacts> ranks, const Comm& leaders) {
  const std::vector<int> machine_of = machines_of(all_gather_gpus(ranks, leaders));
  if (std::set(machine_of.begin(), machine_of.end()).size() == machine_of.size()) return ranks;

  std::optional<Comm> machine = leaders.split(machine_of[leaders.rank], leaders.rank);
  if (!machine) fail(ErrorKind::system, "MPI cannot make a communicator");
  Json own = Json::array();
  for (const RankFacts& rank : std::exchange(ranks, {})) own.push_back(json_of(rank));
  for (const std::string& bytes : machine->all_gather(encoded(own))) {
    for (const Json& rank : Json::from_cbor(bytes)) ranks.push_back(facts_from(rank));
  }
  machine->free();
  std::ranges::sort(ranks, {}, &RankFacts::rank);
  return ranks;
}

}  // namespace

Settings broadcast_settings(const Settings& own, const Comm& comm) {
  std::string bytes = encoded(json_of(own));
  comm.broadcast(bytes);
  return settings_from(Json::from_cbor(bytes));
}

RankPlan exchange_and_plan(RankFacts& own, const Connection& connection) {
  std::vector<RankFacts> ranks;
  for (const std::string& bytes : connection.local().gather(encoded(json_of(own)))) {
    ranks.push_back(facts_from(Json::from_cbor(bytes)));
  }

  std::vector<std::string> local_plans;
  if (connection.local().rank == 0) {
    if (std::ranges::any_of(ranks, binds_cores)) {
      ranks.front().topology = own.topology = read_topology(read_environment());
    }
    ranks = with_rest_of_machine(std::move(ranks), connection.cross());
    const std::vector<RankPlan> plans = plan_machine(ranks);
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      if (ranks[i].node_rank == own.node_rank) local_plans.push_back(encoded(json_of(plans[i])));
    }
  }
  return plan_from(Json::from_cbor(connection.local().scatter(local_plans)));
}

Placement gather_placement(const Context& dist) {
  Channel& channel = channel_of(dist);
  const auto collective = channel.enter({.kind = "gather_placement"});
  Placement placement;
  const Json own = Json::array({json_of(dist.job().facts), json_of(dist.job().plan)});
  for (const std::string& bytes : channel.gather(encoded(own))) {
    const Json both = Json::from_cbor(bytes);
    placement.facts.push_back(facts_from(both[0]));
    placement.plans.push_back(plan_from(both[1]));
  }
  return placement;
}

}  // namespace distinit::detail

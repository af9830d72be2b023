#include "runtime/exchange.hpp"

#include <cstring>
#include <numeric>
#include <set>

#include "collective/job.hpp"
#include "facts/topology.hpp"
#include "plan/cores.hpp"
#include "plan/json.hpp"
#include "plan/visible_devices.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

/// CBOR, unlike JSON text, carries names and variables that are not UTF-8.
std::string encoded(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

int size_of(MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  return size;
}

/// Texts of known lengths, end to end, as MPI's vector collectives take them.
struct Packed {
  explicit Packed(std::vector<int> text_lengths)
      : lengths(std::move(text_lengths)), offsets(lengths.size()) {
    std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
    if (!lengths.empty()) bytes.resize(offsets.back() + lengths.back());
  }

  [[nodiscard]] std::vector<std::string> texts() const {
    std::vector<std::string> all(lengths.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = bytes.substr(offsets[i], lengths[i]);
    return all;
  }

  std::vector<int> lengths;
  std::vector<int> offsets;
  std::string bytes;
};

std::vector<std::string> gather_texts(std::string_view text, const Place& place) {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(place.rank == 0 ? place.size : 0);
  MPI_Gather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, 0, place.comm);
  Packed all(std::move(lengths));
  MPI_Gatherv(text.data(), length, MPI_BYTE, all.bytes.data(), all.lengths.data(),
              all.offsets.data(), MPI_BYTE, 0, place.comm);
  return all.texts();
}

std::string scatter_texts(const std::vector<std::string>& texts, MPI_Comm comm) {
  std::vector<int> lengths(texts.size());
  std::ranges::transform(texts, lengths.begin(),
                         [](const std::string& text) { return static_cast<int>(text.size()); });
  Packed all(std::move(lengths));
  for (std::size_t i = 0; i < texts.size(); ++i)
    std::ranges::copy(texts[i], &all.bytes[all.offsets[i]]);

  int length = 0;
  MPI_Scatter(all.lengths.data(), 1, MPI_INT, &length, 1, MPI_INT, 0, comm);
  std::string own(length, '\0');
  MPI_Scatterv(all.bytes.data(), all.lengths.data(), all.offsets.data(), MPI_BYTE, own.data(),
               length, MPI_BYTE, 0, comm);
  return own;
}

std::vector<std::vector<std::uint64_t>> all_gather_gpus(std::span<const RankFacts> ranks,
                                                        MPI_Comm leaders) {
  std::set<std::uint64_t> own;
  for (const RankFacts& rank : ranks) {
    for (const VisibleGpu& gpu : visible_gpus(rank.gpu)) {
      if (gpu.is_known) own.insert(hash_of(gpu.device.uuid));
    }
  }
  std::vector<std::vector<std::uint64_t>> by_host;
  for (const std::string& bytes : all_gather_texts(encoded(own), leaders)) {
    by_host.push_back(Json::from_cbor(bytes));
  }
  return by_host;
}

/// MPI may see several hosts in one machine, as with containers. If so, the ranks of all hosts that
/// see a common GPU are planned together, so that it is not given out twice.
std::vector<RankFacts> with_rest_of_machine(std::vector<RankFacts> ranks, const Place& leaders) {
  const std::vector<int> machine_of = machines_of(all_gather_gpus(ranks, leaders.comm));
  if (std::set(machine_of.begin(), machine_of.end()).size() == machine_of.size()) return ranks;

  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split(leaders.comm, machine_of[leaders.rank], leaders.rank, &machine);
  Json own = Json::array();
  for (const RankFacts& rank : std::exchange(ranks, {})) own.push_back(json_of(rank));
  for (const std::string& bytes : all_gather_texts(encoded(own), machine)) {
    for (const Json& rank : Json::from_cbor(bytes)) ranks.push_back(facts_from(rank));
  }
  MPI_Comm_free(&machine);
  std::ranges::sort(ranks, {}, &RankFacts::rank);
  return ranks;
}

}  // namespace

void broadcast_text(std::string& text, MPI_Comm comm) {
  auto length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, 0, comm);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_BYTE, 0, comm);
}

std::vector<std::string> all_gather_texts(std::string_view text, MPI_Comm comm) {
  const auto length = static_cast<int>(text.size());
  std::vector<int> lengths(size_of(comm));
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm);
  Packed all(std::move(lengths));
  MPI_Allgatherv(text.data(), length, MPI_BYTE, all.bytes.data(), all.lengths.data(),
                 all.offsets.data(), MPI_BYTE, comm);
  return all.texts();
}

Settings broadcast_settings(const Settings& own, MPI_Comm comm) {
  std::string bytes = encoded(json_of(own));
  broadcast_text(bytes, comm);
  return settings_from(Json::from_cbor(bytes));
}

RankPlan exchange_and_plan(RankFacts& own, const Connection& connection) {
  std::vector<RankFacts> ranks;
  for (const std::string& bytes : gather_texts(encoded(json_of(own)), connection.local())) {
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
  return plan_from(Json::from_cbor(scatter_texts(local_plans, connection.local().comm)));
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

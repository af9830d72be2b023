#include "cli/placement.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "plan/json.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::Json;

struct LocalPlace {
  int rank;
  int size;
};

std::vector<LocalPlace> local_places(const Placement& placement) {
  std::map<int, int> ranks_on_host;
  std::vector<LocalPlace> places;
  places.reserve(placement.facts.size());
  for (const detail::RankFacts& facts : placement.facts)
    places.push_back({ranks_on_host[facts.node_rank]++, 0});
  for (std::size_t i = 0; i < places.size(); ++i)
    places[i].size = ranks_on_host[placement.facts[i].node_rank];
  return places;
}

std::string master_seed_of(const Placement& placement) {
  return std::to_string(detail::options_of(placement.facts.front().settings).seed.value_or(0));
}

Json rank_json(const detail::RankFacts& facts, const detail::RankPlan& plan, LocalPlace local) {
  const Json gpu = detail::json_of(plan)["gpu"];
  return {
      {"rank", facts.rank},
      {"local_rank", local.rank},
      {"local_size", local.size},
      {"node_rank", facts.node_rank},
      {"host", facts.host},
      {"seed", std::to_string(plan.seed)},
      {"gpus", gpu["devices"]},
      {"cuda_visible_devices", gpu["visible_devices"]},
      {"cpus", plan.cpus},
      {"intra_op_threads", plan.threads.intra_op},
      {"inter_op_threads", plan.threads.inter_op},
      {"warnings", plan.findings.warnings},
      {"reasons",
       {{"gpus", plan.gpu.reason}, {"cpus", plan.cpus_reason}, {"threads", plan.threads.reason}}},
      {"facts", detail::json_of(facts)}};
}

/// The first group of a UUID is enough to find the card in nvidia-smi -L.
std::string gpus_cell(const std::vector<Gpu>& gpus) {
  std::vector<std::string> names;
  for (const Gpu& gpu : gpus) {
    names.push_back(gpu.uuid.substr(0, 12));
    if (gpus.size() == 1 && !gpu.pci_bus_id.empty()) names.back() += " at " + gpu.pci_bus_id;
  }
  return names.empty() ? "-" : fmt::to_string(fmt::join(names, ","));
}

/// Counts UTF-8 characters, by leaving out the continuation bytes.
std::size_t width_of(std::string_view cell) {
  return std::ranges::count_if(
      cell, [](char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; });
}

}  // namespace

std::string placement_json(const Placement& placement) {
  Json document{{"format", placement_format},
                {"size", placement.facts.size()},
                {"master_seed", master_seed_of(placement)},
                {"ranks", Json::array()}};
  const std::vector<LocalPlace> places = local_places(placement);
  for (std::size_t i = 0; i < places.size(); ++i) {
    document["ranks"].push_back(rank_json(placement.facts[i], placement.plans[i], places[i]));
  }
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string placement_table(const Placement& placement) {
  std::vector<std::vector<std::string>> rows{
      {"RANK", "HOST", "NODE", "LOCAL", "SEED", "GPUS", "CPUS", "INTRA-OP", "INTER-OP"}};
  const std::vector<LocalPlace> places = local_places(placement);
  std::size_t hosts = 0;
  for (std::size_t i = 0; i < places.size(); ++i) {
    const detail::RankFacts& facts = placement.facts[i];
    const detail::RankPlan& plan = placement.plans[i];
    hosts += places[i].rank == 0 ? 1 : 0;
    rows.push_back({std::to_string(facts.rank), facts.host, std::to_string(facts.node_rank),
                    fmt::format("{} of {}", places[i].rank, places[i].size),
                    std::to_string(plan.seed), gpus_cell(plan.gpu.devices),
                    detail::format_ranges(plan.cpus), std::to_string(plan.threads.intra_op),
                    std::to_string(plan.threads.inter_op)});
  }
  return fmt::format("{} on {}, master seed {}\n\n{}", detail::counted(places.size(), "rank"),
                     detail::counted(hosts, "host"), master_seed_of(placement), aligned(rows));
}

detail::HostMap host_map_of(const Placement& placement) {
  detail::HostMap host_map;
  for (const detail::RankFacts& rank : placement.facts) {
    host_map.host_of.push_back(rank.node_rank);
    host_map.host_names.resize(
        std::max<std::size_t>(host_map.host_names.size(), rank.node_rank + 1));
    host_map.host_names[rank.node_rank] = rank.host;
  }
  return host_map;
}

std::string aligned(std::span<const std::vector<std::string>> rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], width_of(row[i]));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += row[i];
      if (i + 1 < row.size()) text.append(widths[i] - width_of(row[i]) + 2, ' ');
    }
    text += '\n';
  }
  return text;
}

}  // namespace distinit::cli

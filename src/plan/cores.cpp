// Divides a machine's cores among its ranks, for the option bind=cores. Each rank gets whole cores
// within its affinity mask, on its GPU's NUMA node if possible. `plan_cores`, at the end, lists the
// stages. This file only computes the plan, which src/runtime applies.

#include "plan/cores.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "plan/matching.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// The state of one rank during core assignment. Cores are indices into the machine's list.
struct BoundRank {
  const RankFacts& facts;
  RankPlan& plan;
  /// The cores that its affinity mask touches, ascending.
  std::vector<int> allowed{};
  /// The NUMA nodes of its GPUs.
  std::set<int> gpu_nodes{};
  /// The NUMA nodes that it is to take its cores from.
  std::set<int> preferred_nodes{};
  std::vector<int> assigned{};
  bool shares_a_core = false;

  [[nodiscard]] bool may_use(int cpu) const {
    return std::ranges::binary_search(facts.cpu.cpus, cpu);
  }
};

struct Core {
  int node;
  std::vector<int> cpus;
  std::vector<BoundRank*> bound_ranks{};
};

using Cores = std::vector<Core>;

bool is_preferred(const BoundRank& rank, const Core& core) {
  return rank.preferred_nodes.contains(core.node);
}

/// How many of its cores a rank may use on each NUMA node.
std::map<int, double> cores_by_node(const BoundRank& rank, const Cores& cores) {
  std::map<int, double> available;
  for (const int core : rank.allowed) ++available[cores[core].node];
  return available;
}

/// Chooses NUMA nodes for ranks that have the same mask and no nearby GPU. `load` counts the ranks
/// on each node.
void spread_over_nodes(std::span<BoundRank* const> group, const Cores& cores,
                       std::map<int, double>& load) {
  const std::map<int, double> available = cores_by_node(*group.front(), cores);
  std::vector<int> nodes;
  for (const auto& [node, count] : available) {
    if (load[node] == 0) nodes.push_back(node);
  }
  if (nodes.size() <= group.size()) {
    nodes.clear();
    while (nodes.size() < group.size()) {
      const auto share = [&](const auto& node) { return node.second / (load[node.first] + 1); };
      nodes.push_back(std::ranges::max_element(available, {}, share)->first);
      ++load[nodes.back()];
    }
    std::ranges::sort(nodes);
  } else {
    for (const int node : nodes) ++load[node];
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    group[i * group.size() / nodes.size()]->preferred_nodes.insert(nodes[i]);
  }
}

void choose_numa_nodes(std::span<BoundRank> bound_ranks, const Cores& cores) {
  std::map<int, double> load;
  std::map<std::vector<int>, std::vector<BoundRank*>> unplaced_by_mask;
  for (BoundRank& rank : bound_ranks) {
    for (const int core : rank.allowed) {
      if (rank.gpu_nodes.contains(cores[core].node)) rank.preferred_nodes.insert(cores[core].node);
    }
    for (const int node : rank.preferred_nodes)
      load[node] += 1.0 / static_cast<double>(rank.preferred_nodes.size());
    if (rank.preferred_nodes.empty()) unplaced_by_mask[rank.allowed].push_back(&rank);
  }
  for (const auto& [mask, group] : unplaced_by_mask) spread_over_nodes(group, cores, load);
}

/// Gives one core each to as many ranks as the masks allow, on another NUMA node if necessary.
void assign_first_cores(std::span<BoundRank> bound_ranks, const Cores& cores) {
  std::vector<BoundRank*> queue;
  for (BoundRank& rank : bound_ranks) queue.push_back(&rank);
  std::ranges::stable_partition(queue,
                                [](const BoundRank* rank) { return !rank->gpu_nodes.empty(); });

  std::vector<Claim> claims;
  for (const BoundRank* rank : queue) {
    std::ranges::stable_partition(claims.emplace_back(Claim{rank->allowed}).choices,
                                  [&](int core) { return is_preferred(*rank, cores[core]); });
  }
  const auto matched = match_claims(claims, static_cast<int>(cores.size()));
  for (std::size_t i = 0; i < queue.size(); ++i) queue[i]->assigned = matched[i];
}

/// Each remaining core goes to the rank with the fewest cores among those that prefer its NUMA
/// node. Cores with the fewest candidates go first.
void assign_remaining_cores(std::span<BoundRank> bound_ranks, const Cores& cores) {
  std::vector<std::pair<int, std::vector<BoundRank*>>> candidates_by_core(cores.size());
  for (BoundRank& rank : bound_ranks) {
    for (const int core : rank.allowed) {
      candidates_by_core[core].first = core;
      if (is_preferred(rank, cores[core])) candidates_by_core[core].second.push_back(&rank);
    }
  }
  for (const BoundRank& rank : bound_ranks) {
    for (const int core : rank.assigned) candidates_by_core[core].second.clear();
  }
  std::ranges::stable_sort(candidates_by_core, {},
                           [](const auto& entry) { return entry.second.size(); });
  for (const auto& [core, candidates] : candidates_by_core) {
    if (candidates.empty()) continue;
    const auto core_count = [](const BoundRank* rank) { return rank->assigned.size(); };
    std::ranges::min(candidates, {}, core_count)->assigned.push_back(core);
  }
}

/// Reorders the cores among ranks with the same mask and nodes, so that each has consecutive cores.
void make_consecutive(std::span<BoundRank> bound_ranks, const Cores& cores) {
  std::map<std::pair<std::set<int>, std::vector<int>>, std::vector<BoundRank*>> alike;
  for (BoundRank& rank : bound_ranks) {
    const auto on_preferred_node = [&](int core) { return is_preferred(rank, cores[core]); };
    if (std::ranges::all_of(rank.assigned, on_preferred_node)) {
      alike[{rank.preferred_nodes, rank.allowed}].push_back(&rank);
    }
  }
  for (const auto& [kind, group] : alike) {
    std::set<int> pool;
    for (const BoundRank* rank : group) pool.insert(rank->assigned.begin(), rank->assigned.end());
    auto next = pool.begin();
    for (BoundRank* rank : group) {
      for (int& core : rank->assigned) core = *next++;
    }
  }
}

/// Lets each rank without a core share another rank's, where a hardware thread is free if possible.
void assign_shared_cores(std::span<BoundRank> bound_ranks, Cores& cores) {
  for (BoundRank& rank : bound_ranks) {
    for (const int core : rank.assigned) cores[core].bound_ranks.push_back(&rank);
  }
  for (BoundRank& rank : bound_ranks) {
    if (!rank.assigned.empty()) continue;
    rank.assigned = {std::ranges::min(rank.allowed, {}, [&](int index) {
      const Core& core = cores[index];
      return std::tuple(core.bound_ranks.size() / core.cpus.size(), !is_preferred(rank, core),
                        core.bound_ranks.size());
    })};
    cores[rank.assigned.front()].bound_ranks.push_back(&rank);
  }
}

/// Divides a core's hardware threads among its ranks. A rank that is left without one shares them
/// all.
void assign_hardware_threads(const Core& core) {
  std::map<const BoundRank*, int> taken;
  for (const int cpu : core.cpus) {
    BoundRank* const owner = std::ranges::min(core.bound_ranks, {}, [&](const BoundRank* rank) {
      return std::pair(!rank->may_use(cpu), taken[rank]);
    });
    if (!owner->may_use(cpu)) continue;
    owner->plan.cpus.push_back(cpu);
    ++taken[owner];
  }
  for (BoundRank* rank : core.bound_ranks) {
    rank->shares_a_core |= core.bound_ranks.size() > 1;
    if (taken[rank] > 0) continue;
    std::ranges::copy_if(core.cpus, std::back_inserter(rank->plan.cpus),
                         [&](int cpu) { return rank->may_use(cpu); });
  }
}

std::string describe_nodes(const std::set<int>& nodes) {
  const std::vector<int> numbers(nodes.upper_bound(unknown_numa_node), nodes.end());
  if (numbers.empty()) return "the host";
  return fmt::format("NUMA node{} {}", numbers.size() > 1 ? "s" : "", format_ranges(numbers));
}

void explain_cores(const BoundRank& rank, const Cores& cores) {
  std::set<int> nodes;
  for (const int core : rank.assigned) nodes.insert(cores[core].node);
  const bool is_near = std::ranges::includes(rank.gpu_nodes, nodes);
  std::string_view why = is_near ? "next to its GPU" : "since its GPU's NUMA node has no free core";
  if (rank.gpu_nodes.empty()) {
    why = rank.plan.gpu.devices.empty() ? "to spread the ranks"
                                        : "since its GPU's NUMA node is unknown";
  }
  rank.plan.cpus_reason = fmt::format(
      "{} of {}, {}", rank.shares_a_core ? "part of a core" : counted(rank.assigned.size(), "core"),
      describe_nodes(nodes), why);

  const std::string_view remedy = rank.facts.launcher.name == "srun"
                                      ? "srun --cpu-bind=none and a larger --cpus-per-task"
                                      : "mpirun --bind-to none";
  std::string_view problem;
  if (!is_near && !rank.gpu_nodes.empty())
    problem = "no free core next to its GPU, so it runs on another NUMA node";
  if (rank.shares_a_core) problem = "too few cores, so it shares one with another rank";
  if (problem.empty()) return;
  rank.plan.findings.warnings.push_back(
      fmt::format("bind=cores: this rank's affinity mask has {}. Start fewer ranks, or use {}",
                  problem, remedy));
}

/// Warns a rank that has efficiency cores while another is faster, since each step waits for the
/// slowest.
void warn_of_slower_cores(std::span<BoundRank> bound_ranks, const Topology& topology) {
  const auto slow_cpus = [&](const BoundRank& rank) {
    std::vector<int> slow;
    std::ranges::set_intersection(rank.plan.cpus, topology.efficiency_cpus,
                                  std::back_inserter(slow));
    return slow;
  };
  const auto fast_count = [&](const BoundRank& rank) {
    return rank.plan.cpus.size() - slow_cpus(rank).size();
  };
  std::size_t max_fast = 0;
  for (const BoundRank& rank : bound_ranks) max_fast = std::max(max_fast, fast_count(rank));
  for (BoundRank& rank : bound_ranks) {
    const std::vector<int> slow = slow_cpus(rank);
    if (slow.empty() || fast_count(rank) == max_fast) continue;
    rank.plan.findings.warnings.push_back(fmt::format(
        "bind=cores: this rank's CPUs {} are efficiency cores, and another rank has faster ones. "
        "Keep the job on one kind of core with taskset, or use bind=none",
        format_ranges(slow)));
  }
}

void warn_of_cores_outside_job(const BoundRank& rank, std::span<const RankFacts> ranks) {
  const int outsiders = ranks_outside_job(rank.facts, ranks);
  // If the launcher has narrowed the mask, its cores may well be reserved for this job.
  if (outsiders == 0 || std::ssize(rank.facts.cpu.cpus) < rank.facts.cpu.machine_cpus) return;
  rank.plan.findings.warnings.push_back(fmt::format(
      "bind=cores gives this job all of the host's cores, but the launcher started {} on it, "
      "outside this job's communicator. Have the launcher bind each rank, or use bind=none",
      counted(outsiders, "other rank")));
}

std::vector<BoundRank> ranks_to_bind(std::span<const RankFacts> ranks,
                                     std::span<const Options> options, std::span<RankPlan> plans,
                                     const Topology& topology, const Cores& cores) {
  std::vector<BoundRank> bound_ranks;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (options[i].bind != Bind::cores || ranks[i].cpu.cpus.empty()) continue;
    BoundRank& rank = bound_ranks.emplace_back(BoundRank{ranks[i], plans[i]});
    for (int core = 0; core < std::ssize(cores); ++core) {
      const auto may_use = [&](int cpu) { return rank.may_use(cpu); };
      if (std::ranges::any_of(cores[core].cpus, may_use)) rank.allowed.push_back(core);
    }
    for (const Gpu& gpu : plans[i].gpu.devices) {
      for (const int node : numa_nodes_near(topology, gpu.pci_bus_id)) rank.gpu_nodes.insert(node);
    }
    plans[i].cpus.clear();
    if (!topology.problem.empty()) plans[i].findings.errors.push_back(topology.problem);
  }
  return bound_ranks;
}

}  // namespace

bool binds_cores(const RankFacts& rank) {
  const auto setting = rank.settings.find("bind");
  return setting != rank.settings.end() && setting->second.text == "cores";
}

Topology machine_topology(std::span<const RankFacts> ranks) {
  const auto with_topology =
      std::ranges::find_if(ranks, [](const RankFacts& rank) { return rank.topology.has_value(); });
  Topology topology = with_topology == ranks.end() ? Topology{} : *with_topology->topology;

  std::set<int> listed;
  for (const NumaNode& node : topology.numa_nodes) {
    for (const std::vector<int>& core : node.cores) listed.insert(core.begin(), core.end());
  }
  std::map<int, std::vector<int>> unlisted_by_core;
  for (const RankFacts& rank : ranks) {
    for (std::size_t i = 0; i < rank.cpu.cpus.size(); ++i) {
      const int cpu = rank.cpu.cpus[i];
      const int core = i < rank.cpu.cores.size() ? rank.cpu.cores[i] : cpu;
      if (listed.insert(cpu).second) unlisted_by_core[core].push_back(cpu);
    }
  }
  if (!unlisted_by_core.empty()) topology.numa_nodes.push_back({.number = unknown_numa_node});
  for (const auto& [core, cpus] : unlisted_by_core)
    topology.numa_nodes.back().cores.push_back(cpus);
  return topology;
}

std::vector<int> numa_nodes_near(const Topology& topology, std::string_view pci_bus_id) {
  const auto slot = std::ranges::find(topology.gpus, pci_bus_id, &GpuSlot::pci_bus_id);
  return slot == topology.gpus.end() ? std::vector<int>{} : slot->numa_nodes;
}

void plan_cores(std::span<const RankFacts> ranks, std::span<const Options> options,
                std::span<RankPlan> plans) {
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    plans[i].cpus = ranks[i].cpu.cpus;
    plans[i].cpus_reason = "bind=none keeps its affinity mask";
  }
  if (std::ranges::count(options, Bind::cores, &Options::bind) == 0) return;

  const Topology topology = machine_topology(ranks);
  Cores cores;
  for (const NumaNode& node : topology.numa_nodes) {
    for (const std::vector<int>& cpus : node.cores) cores.push_back({node.number, cpus});
  }
  std::vector<BoundRank> bound_ranks = ranks_to_bind(ranks, options, plans, topology, cores);
  choose_numa_nodes(bound_ranks, cores);
  assign_first_cores(bound_ranks, cores);
  assign_remaining_cores(bound_ranks, cores);
  make_consecutive(bound_ranks, cores);
  assign_shared_cores(bound_ranks, cores);
  for (const Core& core : cores) {
    if (!core.bound_ranks.empty()) assign_hardware_threads(core);
  }
  for (const BoundRank& rank : bound_ranks) {
    std::ranges::sort(rank.plan.cpus);
    explain_cores(rank, cores);
    warn_of_cores_outside_job(rank, ranks);
  }
  warn_of_slower_cores(bound_ranks, topology);
}

}  // namespace distinit::detail

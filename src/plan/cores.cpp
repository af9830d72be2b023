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

/// One rank while the cores are dealt out. Cores are indices into the machine's list.
struct Tenant {
  const RankFacts& facts;
  RankPlan& plan;
  /// The cores that its affinity mask touches, ascending.
  std::vector<int> allowed{};
  /// The NUMA nodes of its GPUs.
  std::set<int> near{};
  /// The NUMA nodes that it is to take its cores from.
  std::set<int> home{};
  std::vector<int> given{};
  bool shares_a_core = false;

  [[nodiscard]] bool may_use(int cpu) const {
    return std::ranges::binary_search(facts.cpu.cpus, cpu);
  }
};

struct Core {
  int node;
  std::vector<int> cpus;
  std::vector<Tenant*> tenants{};
};

using Cores = std::vector<Core>;

bool is_at_home(const Tenant& tenant, const Core& core) { return tenant.home.contains(core.node); }

/// How many of its cores a rank may use on each NUMA node.
std::map<int, double> room_by_node(const Tenant& tenant, const Cores& cores) {
  std::map<int, double> room;
  for (const int core : tenant.allowed) ++room[cores[core].node];
  return room;
}

/// Homes for ranks that have one mask and no GPU to follow. `load` counts the ranks on each node.
void spread_over_nodes(std::span<Tenant* const> group, const Cores& cores,
                       std::map<int, double>& load) {
  const std::map<int, double> room = room_by_node(*group.front(), cores);
  std::vector<int> nodes;
  for (const auto& [node, count] : room) {
    if (load[node] == 0) nodes.push_back(node);
  }
  if (nodes.size() <= group.size()) {
    nodes.clear();
    while (nodes.size() < group.size()) {
      const auto share = [&](const auto& node) { return node.second / (load[node.first] + 1); };
      nodes.push_back(std::ranges::max_element(room, {}, share)->first);
      ++load[nodes.back()];
    }
    std::ranges::sort(nodes);
  } else {
    for (const int node : nodes) ++load[node];
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    group[i * group.size() / nodes.size()]->home.insert(nodes[i]);
  }
}

void choose_homes(std::span<Tenant> tenants, const Cores& cores) {
  std::map<int, double> load;
  std::map<std::vector<int>, std::vector<Tenant*>> homeless_by_mask;
  for (Tenant& tenant : tenants) {
    for (const int core : tenant.allowed) {
      if (tenant.near.contains(cores[core].node)) tenant.home.insert(cores[core].node);
    }
    for (const int node : tenant.home) load[node] += 1.0 / static_cast<double>(tenant.home.size());
    if (tenant.home.empty()) homeless_by_mask[tenant.allowed].push_back(&tenant);
  }
  for (const auto& [mask, group] : homeless_by_mask) spread_over_nodes(group, cores, load);
}

/// One core each for as many ranks as the masks allow, away from home if need be.
void deal_first_cores(std::span<Tenant> tenants, const Cores& cores) {
  std::vector<Tenant*> queue;
  for (Tenant& tenant : tenants) queue.push_back(&tenant);
  std::ranges::stable_partition(queue, [](const Tenant* tenant) { return !tenant->near.empty(); });

  std::vector<Claim> claims;
  for (const Tenant* tenant : queue) {
    std::ranges::stable_partition(claims.emplace_back(Claim{tenant->allowed}).choices,
                                  [&](int core) { return is_at_home(*tenant, cores[core]); });
  }
  const auto matched = match_claims(claims, static_cast<int>(cores.size()));
  for (std::size_t i = 0; i < queue.size(); ++i) queue[i]->given = matched[i];
}

/// Each other core goes to the poorest rank at home there, the least contested cores first.
void deal_other_cores(std::span<Tenant> tenants, const Cores& cores) {
  std::vector<std::pair<int, std::vector<Tenant*>>> contests(cores.size());
  for (Tenant& tenant : tenants) {
    for (const int core : tenant.allowed) {
      contests[core].first = core;
      if (is_at_home(tenant, cores[core])) contests[core].second.push_back(&tenant);
    }
  }
  for (const Tenant& tenant : tenants) {
    for (const int core : tenant.given) contests[core].second.clear();
  }
  std::ranges::stable_sort(contests, {}, [](const auto& contest) { return contest.second.size(); });
  for (const auto& [core, rivals] : contests) {
    if (rivals.empty()) continue;
    const auto wealth = [](const Tenant* tenant) { return tenant->given.size(); };
    std::ranges::min(rivals, {}, wealth)->given.push_back(core);
  }
}

/// Ranks that could swap their cores do so, until each has a run of neighbours.
void make_consecutive(std::span<Tenant> tenants, const Cores& cores) {
  std::map<std::pair<std::set<int>, std::vector<int>>, std::vector<Tenant*>> alike;
  for (Tenant& tenant : tenants) {
    const auto at_home = [&](int core) { return is_at_home(tenant, cores[core]); };
    if (std::ranges::all_of(tenant.given, at_home)) {
      alike[{tenant.home, tenant.allowed}].push_back(&tenant);
    }
  }
  for (const auto& [kind, group] : alike) {
    std::set<int> pool;
    for (const Tenant* tenant : group) pool.insert(tenant->given.begin(), tenant->given.end());
    auto next = pool.begin();
    for (Tenant* tenant : group) {
      for (int& core : tenant->given) core = *next++;
    }
  }
}

/// Ranks that are left without a core join another, where a sibling thread is free if possible.
void move_in(std::span<Tenant> tenants, Cores& cores) {
  for (Tenant& tenant : tenants) {
    for (const int core : tenant.given) cores[core].tenants.push_back(&tenant);
  }
  for (Tenant& tenant : tenants) {
    if (!tenant.given.empty()) continue;
    tenant.given = {std::ranges::min(tenant.allowed, {}, [&](int index) {
      const Core& core = cores[index];
      return std::tuple(core.tenants.size() / core.cpus.size(), !is_at_home(tenant, core),
                        core.tenants.size());
    })};
    cores[tenant.given.front()].tenants.push_back(&tenant);
  }
}

void deal_hardware_threads(const Core& core) {
  std::map<const Tenant*, int> taken;
  for (const int cpu : core.cpus) {
    Tenant* const taker = std::ranges::min(core.tenants, {}, [&](const Tenant* tenant) {
      return std::pair(!tenant->may_use(cpu), taken[tenant]);
    });
    if (!taker->may_use(cpu)) continue;
    taker->plan.cpus.push_back(cpu);
    ++taken[taker];
  }
  for (Tenant* tenant : core.tenants) {
    tenant->shares_a_core |= core.tenants.size() > 1;
    if (taken[tenant] > 0) continue;
    std::ranges::copy_if(core.cpus, std::back_inserter(tenant->plan.cpus),
                         [&](int cpu) { return tenant->may_use(cpu); });
  }
}

std::string name_nodes(const std::set<int>& nodes) {
  const std::vector<int> numbers(nodes.upper_bound(-1), nodes.end());
  if (numbers.empty()) return "the host";
  return fmt::format("NUMA node{} {}", numbers.size() > 1 ? "s" : "", format_ranges(numbers));
}

void explain_cores(const Tenant& tenant, const Cores& cores) {
  std::set<int> nodes;
  for (const int core : tenant.given) nodes.insert(cores[core].node);
  const bool is_near = std::ranges::includes(tenant.near, nodes);
  std::string_view why = is_near ? "next to its GPU" : "since its GPU's has none for it";
  if (tenant.near.empty()) {
    why = tenant.plan.gpu.devices.empty() ? "to spread the ranks" : "its GPU's place being unknown";
  }
  tenant.plan.cpus_reason =
      fmt::format("{} of {}, {}",
                  tenant.shares_a_core ? "part of a core" : counted(tenant.given.size(), "core"),
                  name_nodes(nodes), why);

  const std::string_view remedy = tenant.facts.launcher.name == "srun"
                                      ? "srun --cpu-bind=none and a larger --cpus-per-task"
                                      : "mpirun --bind-to none";
  std::string_view trouble;
  if (!is_near && !tenant.near.empty())
    trouble = "no free core next to its GPU, so it is far from it";
  if (tenant.shares_a_core) trouble = "too few cores, so it shares one with another rank";
  if (trouble.empty()) return;
  tenant.plan.findings.warnings.push_back(
      fmt::format("bind=cores: this rank's affinity mask has {}. Start fewer ranks, or use {}",
                  trouble, remedy));
}

/// Every step waits for the slowest rank.
void warn_of_slower_cores(std::span<Tenant> tenants, const Topology& topology) {
  const auto slow_cpus = [&](const Tenant& tenant) {
    std::vector<int> slow;
    std::ranges::set_intersection(tenant.plan.cpus, topology.efficiency_cpus,
                                  std::back_inserter(slow));
    return slow;
  };
  const auto fast_count = [&](const Tenant& tenant) {
    return tenant.plan.cpus.size() - slow_cpus(tenant).size();
  };
  std::size_t most_fast = 0;
  for (const Tenant& tenant : tenants) most_fast = std::max(most_fast, fast_count(tenant));
  for (Tenant& tenant : tenants) {
    const std::vector<int> slow = slow_cpus(tenant);
    if (slow.empty() || fast_count(tenant) == most_fast) continue;
    tenant.plan.findings.warnings.push_back(fmt::format(
        "bind=cores: this rank's CPUs {} are efficiency cores, and another rank has faster ones. "
        "Keep the job on one kind of core with taskset, or use bind=none",
        format_ranges(slow)));
  }
}

void warn_of_cores_outside_job(const Tenant& tenant, std::span<const RankFacts> ranks) {
  const int outsiders = ranks_outside_job(tenant.facts, ranks);
  // A narrower mask may be this job's own.
  if (outsiders == 0 || std::ssize(tenant.facts.cpu.cpus) < tenant.facts.cpu.machine_cpus) return;
  tenant.plan.findings.warnings.push_back(fmt::format(
      "bind=cores gives this job all of the host's cores, but the launcher started {} on it, "
      "outside this job's communicator. Have the launcher bind each rank, or use bind=none",
      counted(outsiders, "other rank")));
}

std::vector<Tenant> tenants_of(std::span<const RankFacts> ranks, std::span<const Options> options,
                               std::span<RankPlan> plans, const Topology& topology,
                               const Cores& cores) {
  std::vector<Tenant> tenants;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (options[i].bind != Bind::cores || ranks[i].cpu.cpus.empty()) continue;
    Tenant& tenant = tenants.emplace_back(Tenant{ranks[i], plans[i]});
    for (int core = 0; core < std::ssize(cores); ++core) {
      const auto may_use = [&](int cpu) { return tenant.may_use(cpu); };
      if (std::ranges::any_of(cores[core].cpus, may_use)) tenant.allowed.push_back(core);
    }
    for (const Gpu& gpu : plans[i].gpu.devices) {
      for (const int node : numa_nodes_near(topology, gpu.pci_bus_id)) tenant.near.insert(node);
    }
    plans[i].cpus.clear();
    if (!topology.problem.empty()) plans[i].findings.errors.push_back(topology.problem);
  }
  return tenants;
}

}  // namespace

bool binds_cores(const RankFacts& rank) {
  const auto setting = rank.settings.find("bind");
  return setting != rank.settings.end() && setting->second.text == "cores";
}

Topology machine_topology(std::span<const RankFacts> ranks) {
  const auto carrier =
      std::ranges::find_if(ranks, [](const RankFacts& rank) { return rank.topology.has_value(); });
  Topology topology = carrier == ranks.end() ? Topology{} : *carrier->topology;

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
  if (!unlisted_by_core.empty()) topology.numa_nodes.push_back({.number = -1});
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
  std::vector<Tenant> tenants = tenants_of(ranks, options, plans, topology, cores);
  choose_homes(tenants, cores);
  deal_first_cores(tenants, cores);
  deal_other_cores(tenants, cores);
  make_consecutive(tenants, cores);
  move_in(tenants, cores);
  for (const Core& core : cores) {
    if (!core.tenants.empty()) deal_hardware_threads(core);
  }
  for (const Tenant& tenant : tenants) {
    std::ranges::sort(tenant.plan.cpus);
    explain_cores(tenant, cores);
    warn_of_cores_outside_job(tenant, ranks);
  }
  warn_of_slower_cores(tenants, topology);
}

}  // namespace distinit::detail

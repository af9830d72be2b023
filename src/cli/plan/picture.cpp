#include "cli/plan/picture.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "cli/placement.hpp"
#include "plan/cores.hpp"
#include "report/escape.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::counted;
using detail::RankFacts;
using detail::RankPlan;

/// One line of the tree, and those under it.
struct Branch {
  std::vector<std::string> cells;
  std::vector<Branch> children{};
};

struct HostView {
  std::vector<RankFacts> facts;
  std::vector<RankPlan> plans;
};

bool runs_on_core(const RankPlan& plan, const std::vector<int>& core) {
  return std::ranges::any_of(core,
                             [&](int cpu) { return std::ranges::binary_search(plan.cpus, cpu); });
}

/// A character for each core: its one local rank, '*' for several, '.' for none.
std::string core_strip(const detail::NumaNode& node, const HostView& host) {
  constexpr std::string_view marks = "0123456789abcdefghijklmnopqrstuvwxyz";
  std::string strip;
  for (const std::vector<int>& core : node.cores) {
    char mark = '.';
    for (std::size_t local = 0; local < host.plans.size(); ++local) {
      if (!runs_on_core(host.plans[local], core)) continue;
      mark = mark == '.' ? marks[local % marks.size()] : '*';
    }
    strip += mark;
  }
  return strip;
}

std::vector<std::string> rank_cells(std::string place, const RankFacts& facts,
                                    const RankPlan& plan) {
  return {std::move(place), fmt::format("rank {}", facts.rank),
          "cpus " + detail::format_ranges(plan.cpus),
          fmt::format("threads {}+{}", plan.threads.intra_op, plan.threads.inter_op)};
}

/// The GPUs that any rank of the host sees, in PCI order. A cgroup may show each rank only its own.
std::vector<detail::GpuDevice> gpus_of_host(const HostView& host) {
  std::map<std::pair<std::string, std::string>, detail::GpuDevice> by_place;
  const auto add = [&](const detail::GpuDevice& gpu) {
    by_place.emplace(std::pair(gpu.pci_bus_id, gpu.uuid), gpu);
  };
  for (std::size_t i = 0; i < host.facts.size(); ++i) {
    for (const detail::GpuDevice& gpu : host.facts[i].gpu.devices) {
      if (!gpu.is_partitioned) add(gpu);
      std::ranges::for_each(gpu.slices, add);
    }
    for (const Gpu& gpu : host.plans[i].gpu.devices) add({gpu.uuid, gpu.pci_bus_id, gpu.name});
  }
  std::vector<detail::GpuDevice> gpus;
  gpus.reserve(by_place.size());
  for (const auto& [place, gpu] : by_place) gpus.push_back(gpu);
  return gpus;
}

void add_gpu_rows(const detail::GpuDevice& gpu, const HostView& host, Branch& parent) {
  std::string label = fmt::format("{} {} {}", gpu.uuid.starts_with("MIG-") ? "MIG" : "GPU",
                                  gpu.pci_bus_id.empty() ? gpu.uuid : gpu.pci_bus_id, gpu.name);
  if (gpu.name.empty()) label.pop_back();
  const std::size_t before = parent.children.size();
  for (std::size_t i = 0; i < host.plans.size(); ++i) {
    if (std::ranges::count(host.plans[i].gpu.devices, gpu.uuid, &Gpu::uuid) == 0) continue;
    parent.children.push_back({rank_cells(label, host.facts[i], host.plans[i])});
  }
  if (parent.children.size() == before) parent.children.push_back({{label, "unused"}});
}

Branch host_branch(const HostView& host) {
  const detail::Topology topology = machine_topology(host.facts);
  Branch root{{host.facts.front().host}};
  for (const detail::NumaNode& node : topology.numa_nodes) {
    root.children.push_back({{fmt::format(
        "{}  {}  [{}]", node.number < 0 ? "NUMA unknown" : fmt::format("NUMA {}", node.number),
        counted(node.cores.size(), "core"), core_strip(node, host))}});
  }
  // Returns the NUMA node that passes the test if exactly one does, and otherwise the host.
  const auto parent_where = [&](const auto& test) -> Branch& {
    const auto& nodes = topology.numa_nodes;
    if (std::ranges::count_if(nodes, test) != 1) return root;
    return root.children[std::ranges::find_if(nodes, test) - nodes.begin()];
  };

  for (const detail::GpuDevice& gpu : gpus_of_host(host)) {
    const std::vector<int> near = numa_nodes_near(topology, gpu.pci_bus_id);
    add_gpu_rows(gpu, host, parent_where([&](const detail::NumaNode& node) {
                   return std::ranges::count(near, node.number) > 0;
                 }));
  }
  for (std::size_t i = 0; i < host.plans.size(); ++i) {
    if (!host.plans[i].gpu.devices.empty()) continue;
    const auto has_rank = [&](const detail::NumaNode& node) {
      return std::ranges::any_of(
          node.cores, [&](const auto& core) { return runs_on_core(host.plans[i], core); });
    };
    parent_where(has_rank).children.push_back({rank_cells("no GPU", host.facts[i], host.plans[i])});
  }
  return root;
}

void flatten_branches(const Branch& parent, const std::string& indent,
                      std::vector<std::vector<std::string>>& rows) {
  for (const Branch& branch : parent.children) {
    const bool is_last = &branch == &parent.children.back();
    rows.push_back(branch.cells);
    rows.back().front().insert(0, indent + (is_last ? "└─ " : "├─ "));
    flatten_branches(branch, indent + (is_last ? "   " : "│  "), rows);
  }
}

/// Adds a row for each different text that `texts_of` gives, with the ranks that have that text.
void add_reasons(std::string title, const detail::Placement& placement,
                 std::vector<std::string> (*texts_of)(const RankPlan&),
                 std::vector<std::vector<std::string>>& rows) {
  std::vector<std::string> texts;
  std::map<std::string, std::vector<int>> ranks_by_text;
  for (int rank = 0; rank < std::ssize(placement.plans); ++rank) {
    for (const std::string& text : texts_of(placement.plans[rank])) {
      if (!ranks_by_text.contains(text)) texts.push_back(text);
      ranks_by_text[text].push_back(rank);
    }
  }
  for (const std::string& text : texts) {
    const std::vector<int>& ranks = ranks_by_text[text];
    rows.push_back(
        {std::exchange(title, ""), fmt::format("rank{} {}: {}", ranks.size() > 1 ? "s" : "",
                                               detail::format_ranges(ranks), text)});
  }
}

}  // namespace

std::string placement_picture(const detail::Placement& placement) {
  std::map<int, HostView> hosts;
  for (std::size_t i = 0; i < placement.facts.size(); ++i) {
    HostView& host = hosts[placement.facts[i].node_rank];
    host.facts.push_back(placement.facts[i]);
    host.plans.push_back(placement.plans[i]);
  }
  std::vector<std::vector<std::string>> tree;
  for (const auto& [node_rank, host] : hosts) {
    const Branch root = host_branch(host);
    tree.push_back(root.cells);
    flatten_branches(root, "", tree);
  }

  std::vector<std::vector<std::string>> reasons;
  add_reasons(
      "GPUs", placement, [](const RankPlan& plan) { return std::vector{plan.gpu.reason}; },
      reasons);
  add_reasons(
      "CPUs", placement, [](const RankPlan& plan) { return std::vector{plan.cpus_reason}; },
      reasons);
  add_reasons(
      "Threads", placement, [](const RankPlan& plan) { return std::vector{plan.threads.reason}; },
      reasons);
  add_reasons(
      "Warnings", placement, [](const RankPlan& plan) { return plan.findings.warnings; }, reasons);
  return printable(fmt::format("{} on {}\n\n{}\n{}", counted(placement.facts.size(), "rank"),
                               counted(hosts.size(), "host"), aligned(tree), aligned(reasons)));
}

}  // namespace distinit::cli

#include "launch/job_shape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

/// These variables are not passed on to other hosts. They describe one host or one login, or the
/// launcher sets them itself.
constexpr auto host_variables = std::to_array<std::string_view>(
    {"HOSTNAME", "HOST", "DISPLAY", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "XDG_RUNTIME_DIR", "_"});
constexpr auto host_variable_prefixes = std::to_array<std::string_view>(
    {"SSH_", "OMPI_", "PRTE_", "PMIX_", "SLURM_", "PBS_", "LSB_", "BASH_FUNC_"});

bool is_passed_on(std::string_view name) {
  return std::ranges::count(host_variables, name) == 0 &&
         std::ranges::none_of(host_variable_prefixes,
                              [&](std::string_view prefix) { return name.starts_with(prefix); });
}

void check_count(std::string_view flag, std::optional<int> count) {
  if (count && (*count < 1 || *count > max_job_ranks))
    detail::fail_input("{} cannot be {}; give from 1 to {} ranks", flag, *count, max_job_ranks);
}

}  // namespace

bool is_in_allocation(const detail::Environment& environment) {
  return std::ranges::any_of(
      std::array{"SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE"},
      [&](const char* name) { return detail::variable(environment, name).has_value(); });
}

std::vector<HostSlots> counted_hosts(const JobShape& shape) {
  std::vector<HostSlots> hosts = shape.hosts;
  std::int64_t slots = 0;
  for (HostSlots& host : hosts) {
    if (shape.ranks_per_host && host.slots != 0) host.slots = shape.ranks_per_host;
    if (host.has_auto_slots && !host.slots && !shape.ranks) {
      detail::fail_input(
          "{} has slots=auto, but distinit cannot count its cores from here; give the number of "
          "ranks with -n or --nproc-per-node",
          host.name);
    }
    slots += host.slots.value_or(0);
  }
  auto uncounted_hosts =
      std::ranges::count_if(hosts, [](const HostSlots& host) { return !host.slots; });
  for (HostSlots& host : hosts) {
    if (host.slots) continue;
    const std::int64_t rest =
        std::max<std::int64_t>(0, shape.ranks ? *shape.ranks - slots : uncounted_hosts);
    host.slots = static_cast<int>((rest + uncounted_hosts - 1) / uncounted_hosts);
    slots += *host.slots;
    --uncounted_hosts;
  }
  if (slots == 0) detail::fail_input("the hosts have no slots; give them some, as in node1:4");
  if (shape.ranks > slots) {
    detail::fail_input("-n asks for {} ranks, but the hosts have {}; give them more, as in node1:4",
                       *shape.ranks, detail::counted(slots, "slot"));
  }
  if (!shape.ranks && slots > max_job_ranks)
    detail::fail_input("the hosts have {} slots; give at most {} ranks with -n", slots,
                       max_job_ranks);
  return hosts;
}

std::vector<HostSlots> filled_hosts(const JobShape& shape) {
  std::vector<HostSlots> hosts = counted_hosts(shape);
  int left = shape.ranks.value_or(max_job_ranks);
  for (HostSlots& host : hosts) {
    host.slots = std::min(*host.slots, left);
    left -= *host.slots;
    require_within_max_slots(host);
  }
  std::erase_if(hosts, [](const HostSlots& host) { return host.slots == 0; });
  return hosts;
}

std::vector<std::string> flags_for_job(const JobShape& shape, Mpirun kind,
                                       const detail::Environment& environment) {
  check_count("-n", shape.ranks);
  check_count("--nproc-per-node", shape.ranks_per_host);
  const bool is_local = shape.hosts.empty() && !is_in_allocation(environment);
  const bool is_open_mpi = kind == Mpirun::open_mpi;
  std::vector<std::string> flags;
  std::optional<int> ranks = shape.ranks;
  if (!shape.hosts.empty()) {
    const std::vector<HostSlots> hosts = filled_hosts(shape);
    flags = {is_open_mpi ? "--host" : "-hosts", as_host_list(hosts)};
    ranks = 0;
    for (const HostSlots& host : hosts) *ranks += *host.slots;
  } else if (is_local) {
    if (!ranks) ranks = shape.ranks_per_host;
    if (!ranks)
      detail::fail_input("say how many ranks to start, as in: distinit run -n 2 train.py");
    if (ranks > shape.ranks_per_host.value_or(*ranks)) {
      detail::fail_input(
          "-n asks for {} ranks, and --nproc-per-node allows {} on this machine; name more hosts "
          "with -H",
          *ranks, *shape.ranks_per_host);
    }
  } else if (shape.ranks_per_host && is_open_mpi) {
    // A job that was written for torchrun has one task, and so one slot, on each host.
    flags = {"--map-by", fmt::format("ppr:{}:node:OVERSUBSCRIBE", *shape.ranks_per_host)};
  } else if (shape.ranks_per_host) {
    flags = {"-ppn", std::to_string(*shape.ranks_per_host)};
  }
  if (ranks) flags.insert(flags.end(), {"-n", std::to_string(*ranks)});
  // Hydra passes on the environment, allows more ranks than cores, and binds none.
  if (!is_open_mpi) return flags;

  // Otherwise each of two ranks would get one core, whatever its thread count.
  flags.insert(flags.end(), {"--bind-to", "none"});
  // With this flag, Open MPI 5 would put all ranks of several hosts on the first.
  if (is_local) flags.emplace_back("--oversubscribe");
  for (const auto& [name, value] : environment) {
    if (!is_local && is_passed_on(name)) flags.insert(flags.end(), {"-x", name});
  }
  return flags;
}

}  // namespace distinit::cli

#include "cli/check/launcher.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "cli/check/files.hpp"
#include "launch/program.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

using CommandWords = std::vector<std::string>;

constexpr int max_simulated_hosts = 200;

/// The build embeds launch/on-hosts, so that the command works without any installed files.
constexpr std::string_view on_hosts_text =
#include "on_hosts_text.inc"
    ;

/// These variables describe the real cluster's scheduler and network, which simulated hosts cannot
/// reach.
constexpr auto cluster_variables = std::to_array<std::string_view>(
    {"SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "HYDRA_", "UCX_", "NCCL_SOCKET_IFNAME",
     "OMPI_MCA_btl", "OMPI_MCA_oob", "OMPI_MCA_pml", "OMPI_MCA_mtl", "OMPI_MCA_plm", "PRTE_MCA_"});

constexpr auto mpi_launchers = std::to_array<std::string_view>(
    {"mpirun", "mpiexec", "orterun", "prterun", "srun", "jsrun", "aprun", "flux"});

bool has_program(const CommandWords& words, std::span<const std::string_view> names) {
  return std::ranges::any_of(words, [&](const std::string& word) {
    return std::ranges::count(names, std::filesystem::path(word).stem().string()) > 0;
  });
}

bool mentions(const CommandWords& pattern, std::string_view placeholder) {
  return std::ranges::any_of(pattern, [&](const std::string& word) {
    return word.find(placeholder) != std::string::npos;
  });
}

/// torchrun and its kin take the next word for a Python script, unless this flag is given.
void run_as_program(CommandWords& launcher) {
  constexpr auto run_scripts = std::to_array<std::string_view>({"torchrun", "accelerate"});
  if ((has_program(launcher, run_scripts) || mentions(launcher, "torch.distributed.")) &&
      !mentions(launcher, "--no_python") && !mentions(launcher, "--no-python")) {
    launcher.emplace_back("--no_python");
  }
}

/// The first of the `hosts`, each with the number of ranks that `layout` gives it.
std::vector<HostSlots> hosts_for(std::span<const HostSlots> hosts, const Layout& layout) {
  std::vector<HostSlots> used;
  for (int i = 0; i < layout.hosts() && i < std::ssize(hosts); ++i)
    used.push_back({hosts[i].name, layout.ranks_by_host[i], hosts[i].max_slots});
  return used;
}

std::string slot_list(const Layout& layout) {
  return fmt::format("{}", fmt::join(layout.ranks_by_host, ","));
}

CommandWords filled_pattern(CommandWords words, std::span<const HostSlots> hosts,
                            const Layout& layout) {
  const auto values = std::to_array<std::pair<std::string_view, std::string>>(
      {{"{ranks}", std::to_string(layout.ranks())},
       {"{nodes}", std::to_string(layout.hosts())},
       {"{slots}", slot_list(layout)},
       {"{hosts}", as_host_list(hosts_for(hosts, layout))}});
  for (std::string& word : words) {
    for (const auto& [placeholder, value] : values) {
      for (auto at = word.find(placeholder); at != std::string::npos;
           at = word.find(placeholder, at)) {
        word.replace(at, placeholder.size(), value);
      }
    }
  }
  return words;
}

}  // namespace

void Launcher::check(const Layout& layout) const {
  using detail::fail_input;
  if (!hosts.empty() && layout.hosts() > std::ssize(hosts)) {
    fail_input("layout {} needs {} hosts, but the host file names {}", layout.text(),
               layout.hosts(), hosts.size());
  }
  for (const HostSlots& host : hosts_for(hosts, layout)) require_within_max_slots(host);
  if (simulates(layout) && layout.hosts() > max_simulated_hosts) {
    fail_input("at most {} hosts can be simulated, not {}; give real ones with --hostfile",
               max_simulated_hosts, layout.hosts());
  }
  if (pattern.empty()) return;
  const bool places_ranks = mentions(pattern, "{hosts}") || mentions(pattern, "{slots}");
  if (!places_ranks && !mentions(pattern, "{ranks}")) {
    fail_input("--launcher must say where the number of ranks goes, as in 'srun -K -n {{ranks}}'");
  }
  if (mentions(pattern, "{hosts}") == hosts.empty()) {
    fail_input("--hostfile fills the {{hosts}} of --launcher; give both or neither");
  }
  if (layout.hosts() > 1 && !places_ranks && !mentions(pattern, "{nodes}")) {
    fail_input(
        "layout {} has {} hosts, but --launcher has no place for them; add {{nodes}}, {{hosts}} or "
        "{{slots}}, as in 'srun -K -N {{nodes}} -n {{ranks}}'",
        layout.text(), layout.hosts());
  }
}

bool Launcher::simulates(const Layout& layout) const {
  return pattern.empty() && hosts.empty() && layout.hosts() > 1;
}

ChildCommand Launcher::command(const Layout& layout, const CommandWords& program,
                               const detail::Environment& variables,
                               detail::Environment environment) const {
  CommandWords words;
  if (!pattern.empty()) {
    words = filled_pattern(pattern, hosts, layout);
    run_as_program(words);
  } else if (simulates(layout)) {
    std::erase_if(environment, [](const auto& entry) {
      return std::ranges::any_of(cluster_variables, [&](std::string_view start) {
        return entry.first.starts_with(start);
      });
    });
    environment["MPIRUN"] = mpirun;
    write_helper_file(on_hosts_script, on_hosts_text);
    words = {"bash", on_hosts_script, slot_list(layout)};
  } else {
    // No environment is passed on, since the shell below exports what the ranks need.
    words = flags_for_job({.ranks = layout.ranks(), .hosts = hosts_for(hosts, layout)}, kind, {});
    words.insert(words.begin(), mpirun);
  }
  allow_root(environment);
  for (const auto& [name, value] : variables) environment[name] = value;
  std::ranges::move(wrapped_in_shell(program, variables), std::back_inserter(words));
  return {std::move(words), std::move(environment)};
}

ChildCommand Launcher::torch_command(const Layout& layout, const CommandWords& emulator,
                                     const CommandWords& program,
                                     const detail::Environment& variables,
                                     detail::Environment environment) const {
  if (pattern.empty() || has_program(pattern, mpi_launchers)) {
    return command(layout, in_emulator(emulator, with_torch_variables(program), environment),
                   variables, environment);
  }
  CommandWords words = filled_pattern(pattern, hosts, layout);
  if (!emulator.empty() ||
      std::filesystem::path(program.front()).filename().string().starts_with("python")) {
    run_as_program(words);
  }
  std::ranges::move(in_emulator(emulator, program, environment), std::back_inserter(words));
  for (const auto& [name, value] : variables) environment[name] = value;
  return {std::move(words), std::move(environment)};
}

}  // namespace distinit::cli

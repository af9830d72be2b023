#include "cli/launch/mpirun.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdio>

#include "cli/launch/installation.hpp"
#include "cli/report/escape.hpp"

namespace distinit::cli {

std::string default_mpirun(const detail::Environment& environment) {
  return detail::variable(environment, "MPIRUN").value_or(installation().mpirun);
}

Mpirun kind_of_mpirun(const std::string& mpirun) {
  const std::string command = as_shell_words(std::array{mpirun}) + " --version 2>&1 </dev/null";
  std::string version(4096, '\0');
  if (std::FILE* const pipe = popen(command.c_str(), "r")) {
    version.resize(std::fread(version.data(), 1, version.size(), pipe));
    pclose(pipe);
  }
  const bool is_open_mpi =
      version.find("Open MPI") != std::string::npos || version.find("OpenRTE") != std::string::npos;
  return is_open_mpi ? Mpirun::open_mpi : Mpirun::hydra;
}

std::vector<std::string> flags_for_hosts(Mpirun kind, std::span<const HostSlots> hosts) {
  if (hosts.empty()) return {};
  return {kind == Mpirun::open_mpi ? "--host" : "-hosts", as_host_list(hosts)};
}

void allow_root(detail::Environment& environment) {
  environment.try_emplace("OMPI_ALLOW_RUN_AS_ROOT", "1");
  environment.try_emplace("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
}

std::vector<std::string> wrapped_in_shell(std::span<const std::string> program,
                                          const detail::Environment& variables) {
  std::vector<std::string> exports{"export"};
  for (const auto& [name, value] : variables) exports.push_back(fmt::format("{}={}", name, value));
  const std::string setting = variables.empty() ? "" : as_shell_words(exports) + "; ";
  return {"/bin/sh", "-c", fmt::format("{}exec {}", setting, as_shell_words(program))};
}

std::vector<std::string> with_torch_variables(std::span<const std::string> program) {
  std::vector<std::string> words = installation().own_command;
  words.insert(words.end(), {"exec", "--torch", "--"});
  words.insert(words.end(), program.begin(), program.end());
  return words;
}

}  // namespace distinit::cli

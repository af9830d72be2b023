#include "launch/mpirun.hpp"

#include <fmt/format.h>

#include "launch/installation.hpp"
#include "launch/shell_words.hpp"
#include "launch/supervisor.hpp"
#include "support/fail.hpp"
#include "support/pipe.hpp"
#include "support/text.hpp"

namespace distinit::cli {

std::string default_mpirun(const detail::Environment& environment) {
  return detail::variable(environment, "MPIRUN").value_or(installation().mpirun);
}

Mpirun kind_of_mpirun(const std::string& mpirun) {
  constexpr Seconds time_to_tell_version{15};
  const detail::Pipe pipe;
  const std::string output = fmt::format("/proc/self/fd/{}", pipe.writing_end());
  ChildEnd end;
  try {
    end = Supervisor().run({{mpirun, "--version"}, detail::read_environment()}, output,
                           time_to_tell_version);
  } catch (const Interrupted& interruption) {
    interruption.raise_again();
  }
  if (end.timed_out) {
    detail::fail_input(
        "MPI's launcher {} did not answer --version within {:g} s; try that command yourself, or "
        "name another launcher in MPIRUN",
        detail::in_quotes(mpirun), time_to_tell_version.count());
  }
  const std::string version = pipe.drain();
  const bool is_open_mpi =
      version.find("Open MPI") != std::string::npos || version.find("OpenRTE") != std::string::npos;
  return is_open_mpi ? Mpirun::open_mpi : Mpirun::hydra;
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

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/check/layout.hpp"
#include "launch/supervisor.hpp"
#include "launch/mpirun.hpp"

namespace distinit::cli {

/// How `check` starts a job.
struct Launcher {
  /// The words of `--launcher`, with their placeholders. If empty, `mpirun` is used.
  std::vector<std::string> pattern{};
  /// From `--hostfile`. If empty, `mpirun` gets simulated ones.
  std::vector<std::string> hosts{};
  std::string mpirun{};
  Mpirun kind = Mpirun::open_mpi;
  /// Where `write_on_hosts_script` put it.
  std::filesystem::path on_hosts_script{};

  /// Throws an input error if it has no way to run `layout`.
  void check(const Layout& layout) const;

  [[nodiscard]] bool simulates(const Layout& layout) const;

  /// Runs `program` on `layout`, with `variables` set on every rank.
  [[nodiscard]] ChildCommand command(const Layout& layout, const std::vector<std::string>& program,
                                     const detail::Environment& variables,
                                     detail::Environment environment) const;

  /// The same for a script that expects torchrun's variables. MPI's launchers start it through
  /// `distinit exec --torch`; any other sets them itself. Each rank runs in `emulator`, if any.
  [[nodiscard]] ChildCommand torch_command(const Layout& layout,
                                           const std::vector<std::string>& emulator,
                                           const std::vector<std::string>& program,
                                           const detail::Environment& variables,
                                           detail::Environment environment) const;
};

/// The program carries scripts/on-hosts within it, so that it works from any prefix.
void write_on_hosts_script(const std::filesystem::path& path);

}  // namespace distinit::cli

#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/check/layout.hpp"
#include "launch/job_shape.hpp"
#include "launch/supervisor.hpp"

namespace distinit::cli {

/// Builds the command with which `check` starts one run.
///
/// If the user gave `--launcher`, that command is used. Otherwise the run starts through `mpirun`:
/// on the hosts of `--hostfile`, on this machine, or on hosts that `on-hosts` simulates here if the
/// layout needs several.
struct Launcher {
  /// The words of `--launcher`, with placeholders such as "{ranks}".
  std::vector<std::string> pattern{};
  std::vector<HostSlots> hosts{};
  std::string mpirun{};
  Mpirun kind = Mpirun::open_mpi;
  /// The file to which `command` writes the script `on-hosts` when it needs that script.
  std::filesystem::path on_hosts_script{};

  /// Throws an input error if `layout` cannot be run.
  void check(const Layout& layout) const;

  [[nodiscard]] bool simulates(const Layout& layout) const;

  /// Runs `program` on `layout`, with `variables` set on every rank.
  [[nodiscard]] ChildCommand command(const Layout& layout, const std::vector<std::string>& program,
                                     const detail::Environment& variables,
                                     detail::Environment environment) const;

  /// Like `command`, for a script that expects torchrun's variables. Under an MPI launcher they
  /// come from `distinit exec --torch`, and any other launcher must set them itself. Each rank runs
  /// in `emulator`, unless that is empty.
  [[nodiscard]] ChildCommand torch_command(const Layout& layout,
                                           const std::vector<std::string>& emulator,
                                           const std::vector<std::string>& program,
                                           const detail::Environment& variables,
                                           detail::Environment environment) const;
};

}  // namespace distinit::cli

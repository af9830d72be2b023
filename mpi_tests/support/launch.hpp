#pragma once

#include <string>
#include <string_view>

#include "support/process.hpp"
#include "support/skip.hpp"

namespace distinit::test {

/// The start of a command that runs a job on `layout`: "4" ranks here, hosts of "2+1" ranks, or
/// "3+1+2:round-robin". Options of the launcher may follow it. On hosts, the ranks get no
/// DISTINIT_* variable unless the program is started through `env`. Skips the test if the layout
/// needs hosts and this machine cannot simulate them.
[[nodiscard]] Words mpirun(std::string_view layout);

/// The same for a job on simulated hosts that has no MPI launcher. `kind` is one of those of
/// support/torch-launcher. The job's programs must come from `mpich_build_path`.
[[nodiscard]] Words torch_launcher(std::string layout, std::string_view kind);

void skip_without_hosts();

/// The mpirun of the build's MPI.
[[nodiscard]] std::string launcher_program();

/// Whether the build's launcher is Open MPI's, rather than MPICH's.
[[nodiscard]] bool is_open_mpi();

/// A program of the product, such as "distinit".
[[nodiscard]] std::string product_program(std::string_view name);

/// A program of mpi_tests/programs.
[[nodiscard]] std::string test_program(std::string_view name);

/// A path in the source tree or in the build tree.
[[nodiscard]] std::string source_path(std::string_view relative);
[[nodiscard]] std::string build_path(std::string_view relative);

/// A path in the build of the preset "mpich". Skips the test if it does not exist.
[[nodiscard]] std::string mpich_build_path(std::string_view relative);

/// For LD_LIBRARY_PATH: a folder of mocks, such as "nvml".
[[nodiscard]] std::string mock_folder(std::string_view name);

}  // namespace distinit::test

#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/environment.hpp"

// What `run` and `check` must know of MPI's launchers.

namespace distinit::cli {

enum class Mpirun { open_mpi, hydra };

/// $MPIRUN, else the launcher of the MPI that distinit uses.
[[nodiscard]] std::string default_mpirun(const detail::Environment& environment);

/// Runs `mpirun --version`. Throws an input error if it does not answer.
[[nodiscard]] Mpirun kind_of_mpirun(const std::string& mpirun);

/// Sets the two variables without which Open MPI refuses to run as root, as in most containers.
void allow_root(detail::Environment& environment);

/// Launchers interpret arguments such as ":" and "--mca" in any position, and drop variables over
/// ssh. Wrapping the program in `sh -c 'export ...; exec ...'` protects both from any launcher.
[[nodiscard]] std::vector<std::string> wrapped_in_shell(std::span<const std::string> program,
                                                        const detail::Environment& variables);

/// `program` behind `distinit exec --torch`, which gives it torchrun's variables.
[[nodiscard]] std::vector<std::string> with_torch_variables(std::span<const std::string> program);

}  // namespace distinit::cli

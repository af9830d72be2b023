#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "facts/facts.hpp"
#include "support/environment.hpp"

// Recognizes the launcher, such as mpirun or srun, by its environment variables. This gives a rank
// its local rank before MPI has started.

namespace distinit::detail {

/// The innermost launcher whose variables are set.
[[nodiscard]] LauncherFacts detect_launcher(const Environment& environment);

/// Whether the launcher is torchrun, or another that describes the job only by its variables.
[[nodiscard]] bool is_torch_launcher(const LauncherFacts& launcher);

/// Whether OMP_NUM_THREADS is 1 only because torchrun or `accelerate launch` has set it. That
/// depends on the launcher and on the number of ranks, so it must have no effect.
[[nodiscard]] bool has_launcher_limited_threads(const Environment& environment);

/// `distinit exec` sets this variable for a `dist_init()` in the program that it runs. The note
/// gives the number of `gpus` that exec chose without starting MPI, or else says that exec has
/// started and ended MPI. A note is ignored under a nested launcher.
inline constexpr const char* exec_note_variable = "DISTINIT_EXEC";
[[nodiscard]] std::string exec_note(const LauncherFacts& launcher, std::optional<int> gpus);

/// How the TORCHELASTIC_RUN_ID of `distinit exec --torch` starts, which distinguishes it from
/// torchrun's.
inline constexpr std::string_view own_run_id_prefix = "distinit-exec-";

/// Whether `distinit exec` has already called MPI_Init, which a launcher allows only once for each
/// rank.
[[nodiscard]] bool exec_finalized_mpi(const Environment& environment);

/// Entry `node` of a Slurm list of task counts such as "2(x3),1".
[[nodiscard]] std::optional<int> slurm_tasks_on_node(std::string_view list, int node);

/// An error if the launcher started several processes but MPI_COMM_WORLD has size 1.
[[nodiscard]] std::optional<std::string> launcher_conflict(const LauncherFacts& launcher,
                                                           int mpi_size, std::string_view mpi_name);

}  // namespace distinit::detail

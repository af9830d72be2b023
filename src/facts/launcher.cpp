// Recognizes the launcher, such as mpirun or srun, by its environment variables.

#include "facts/launcher.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "facts/processes.hpp"
#include "options/values.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

struct LauncherVariables {
  std::string_view name;
  /// The variable whose presence shows that this launcher has started the process.
  std::string_view marker;
  std::string_view rank, size, local_rank, local_size;
  bool starts_mpi = true;
};

constexpr std::string_view torchrun = "torchrun";
/// Anything else that sets RANK and WORLD_SIZE, such as a Kubernetes operator or the script itself.
constexpr std::string_view torch_launcher = "a PyTorch launcher";
constexpr std::string_view open_mpi = "Open MPI's mpirun";
constexpr std::string_view slurm = "srun";

// Launchers nest, and an outer one's variables describe the inner one's daemons. Innermost first,
// except for the two that set torchrun's variables, which `is_inner` places.
constexpr auto launchers = std::to_array<LauncherVariables>({
    {torchrun, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
     /*starts_mpi=*/false},
    {"horovodrun with Gloo", "HOROVOD_RANK", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK",
     "HOROVOD_LOCAL_SIZE", /*starts_mpi=*/false},
    {open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MVAPICH2's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
     "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"Hydra's mpiexec", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS"},
    {"PALS's mpiexec", "PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID",
     "PALS_LOCAL_SIZE"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE",
     "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""},
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
    {slurm, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""},
    {"a PMI launcher", "PMI_RANK", "PMI_RANK", "PMI_SIZE", "", ""},
    {torch_launcher, "WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
     /*starts_mpi=*/false},
});

std::optional<int> count_in(const Environment& environment, std::string_view name) {
  const auto count = parse_number<int>(variable(environment, name).value_or(""));
  return count && *count >= 0 ? count : std::nullopt;
}

/// Slurm gives the batch script and the interactive shell step numbers at the top of the range.
bool is_real_slurm_step(const Environment& environment) {
  const auto step =
      parse_number<std::int64_t>(variable(environment, "SLURM_STEP_ID").value_or("0"));
  return step && *step >= 0 && *step <= 0xFFFFFFF0;
}

bool is_torch_name(std::string_view name) { return name == torchrun || name == torch_launcher; }

/// Whether the launcher's marker is set, and not by something else that imitates it.
bool has_launched(const LauncherVariables& launcher, const Environment& environment) {
  const auto marker = variable(environment, launcher.marker);
  if (!marker) return false;
  if (launcher.name == torchrun && marker->starts_with(own_run_id_prefix)) return false;
  if (is_torch_name(launcher.name))
    return variable(environment, launcher.rank) && variable(environment, launcher.size);
  if (launcher.name == slurm) return is_real_slurm_step(environment);
  // Under jsrun, Spectrum MPI repeats the rank and size in Open MPI's variables.
  return launcher.name != open_mpi || marker != variable(environment, "JSM_NAMESPACE_RANK") ||
         variable(environment, launcher.size) != variable(environment, "JSM_NAMESPACE_SIZE");
}

enum class LauncherFamily { torch, other };

LauncherFacts innermost_of(LauncherFamily family, const Environment& environment) {
  for (const LauncherVariables& launcher : launchers) {
    const bool is_in_family = is_torch_name(launcher.name) == (family == LauncherFamily::torch);
    if (!is_in_family || !has_launched(launcher, environment)) continue;
    LauncherFacts facts{.name = std::string(launcher.name),
                        .starts_mpi = launcher.starts_mpi,
                        .rank = count_in(environment, launcher.rank),
                        .size = count_in(environment, launcher.size),
                        .local_rank = count_in(environment, launcher.local_rank),
                        .local_size = count_in(environment, launcher.local_size)};
    // With -pmi-port, Hydra gives the rank this name, and no size.
    if (!facts.rank && launcher.rank == "PMI_RANK") facts.rank = count_in(environment, "PMI_ID");
    if (launcher.name == slurm) {
      if (const auto node = count_in(environment, "SLURM_NODEID")) {
        const auto list = variable(environment, "SLURM_STEP_TASKS_PER_NODE");
        facts.local_size = slurm_tasks_on_node(list.value_or(""), *node);
      }
    }
    return facts;
  }
  return {};
}

bool is_torchrun_worker(const Environment& environment) {
  return innermost_of(LauncherFamily::torch, environment).name == torchrun;
}

/// Looks at the variables with which this process and its ancestors were started, and returns
/// them up to the first that `is_worker` rejects. So the last entry is the launcher's own.
std::vector<Environment> environments_up_to_launcher(bool (*is_worker)(const Environment&)) {
  pid_t process = getpid();
  std::vector chain{environment_of_process(process)};
  while (is_worker(chain.back())) {
    process = parent_of_process(process);
    chain.push_back(environment_of_process(process));
  }
  return chain;
}

/// Either kind of launcher may run inside the other, and the variables alone do not show which.
bool is_inner(const LauncherFacts& torch, const LauncherFacts& other,
              const Environment& environment) {
  const auto is_under_other = [&](const Environment& first) {
    const LauncherFacts found = innermost_of(LauncherFamily::other, first);
    return found.name == other.name && found.rank == other.rank && found.size == other.size;
  };
  if (torch.name == torchrun) {
    // torchrun is the inner one, unless a process between it and this one lacks the other launcher.
    const std::vector<Environment> chain = environments_up_to_launcher(is_torchrun_worker);
    return chain.size() == 1 || std::ranges::all_of(chain, is_under_other);
  }
  if (torch.size.value_or(1) <= 1) return false;
  const bool has_more_ranks = other.size && torch.size > other.size;
  // srun starts MPI jobs and others alike.
  if (other.name == slurm)
    return has_more_ranks ||
           !(variable(environment, "PMI_RANK") || variable(environment, "PMIX_RANK"));
  // A rank has started further ranks, as with torch.multiprocessing.spawn, and has set RANK itself.
  const Environment first = environment_of_process(getpid());
  return has_more_ranks && is_under_other(first) && !variable(first, "RANK");
}

LauncherFacts innermost_launcher(const Environment& environment) {
  const LauncherFacts torch = innermost_of(LauncherFamily::torch, environment);
  const LauncherFacts other = innermost_of(LauncherFamily::other, environment);
  const bool is_torch =
      other.name.empty() || (!torch.name.empty() && is_inner(torch, other, environment));
  return is_torch ? torch : other;
}

}  // namespace

LauncherFacts detect_launcher(const Environment& environment) {
  LauncherFacts launcher = innermost_launcher(environment);
  const std::string note = variable(environment, exec_note_variable).value_or("");
  const auto gpus = parse_number<int>(split(note, ' ').front());
  if (gpus >= 0 && gpus <= max_gpus && note == exec_note(launcher, gpus)) {
    launcher.gpus_from_exec = gpus;
  }
  return launcher;
}

bool is_torch_launcher(const LauncherFacts& launcher) { return is_torch_name(launcher.name); }

bool has_launcher_limited_threads(const Environment& environment) {
  static constexpr std::string_view name = "OMP_NUM_THREADS";
  if (variable(environment, name) != "1") return false;
  // `accelerate launch` starts a single process without torchrun, and always sets this variable.
  const std::vector<Environment> chain = environments_up_to_launcher([](const Environment& first) {
    return is_torchrun_worker(first) || variable(first, "ACCELERATE_DYNAMO_MODE");
  });
  const auto has_one_thread = [](const Environment& first) { return variable(first, name) == "1"; };
  return chain.size() > 1 && std::all_of(chain.begin(), chain.end() - 1, has_one_thread) &&
         !chain.back().empty() && !variable(chain.back(), name);
}

std::string exec_note(const LauncherFacts& launcher, std::optional<int> gpus) {
  return fmt::format("{} under {}", gpus ? counted(*gpus, "GPU") + " chosen" : "MPI ended",
                     launcher.name.empty() ? "no launcher" : launcher.name);
}

bool exec_finalized_mpi(const Environment& environment) {
  const LauncherFacts launcher = innermost_launcher(environment);
  return !launcher.name.empty() &&
         variable(environment, exec_note_variable) == exec_note(launcher, std::nullopt);
}

std::optional<int> slurm_tasks_on_node(std::string_view list, int node) {
  if (node < 0) return std::nullopt;
  for (const std::string_view item : split(trimmed(list), ',')) {
    const std::size_t open = item.find("(x");
    const auto tasks = parse_number<int>(item.substr(0, open));
    std::optional<int> nodes = 1;
    if (open != std::string_view::npos) {
      if (!item.ends_with(')')) return std::nullopt;
      nodes = parse_number<int>(item.substr(open + 2, item.size() - open - 3));
    }
    if (!tasks || !nodes || *tasks < 0 || *nodes < 1) return std::nullopt;
    if (node < *nodes) return tasks;
    node -= *nodes;
  }
  return std::nullopt;
}

std::optional<std::string> launcher_conflict(const LauncherFacts& launcher, int mpi_size,
                                             std::string_view mpi_name) {
  // Not every launcher reports the size, but a rank above 0 still shows that there are others.
  const std::int64_t tasks =
      launcher.size ? *launcher.size
                    : std::max<std::int64_t>({launcher.local_size.value_or(1),
                                              std::int64_t{launcher.rank.value_or(0)} + 1,
                                              std::int64_t{launcher.local_rank.value_or(0)} + 1});
  if (mpi_size > 1 || tasks <= 1) return std::nullopt;
  std::string cause =
      fmt::format("It probably belongs to another MPI: use the mpirun of {}", mpi_name);
  if (is_torch_launcher(launcher)) {
    cause =
        "MPI was started before distinit could connect it: call dist_init() before MPI_Init, or "
        "distinit.init() before mpi4py's MPI is imported";
  } else if (!launcher.starts_mpi) {
    cause = "It starts no MPI job: use mpirun instead";
  } else if (launcher.name == slurm) {
    cause = fmt::format(
        "It probably gave {} no way to find the others: use srun --mpi=pmix for Open MPI, "
        "srun --mpi=pmi2 for MPICH, or mpirun. For a shell, use salloc or srun -n 1 --pty",
        mpi_name);
  }
  return fmt::format("{} started {}{} tasks, but MPI says that the job has size {}. {}",
                     launcher.name, launcher.size ? "" : "at least ", tasks, mpi_size, cause);
}

}  // namespace distinit::detail

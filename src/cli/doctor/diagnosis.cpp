// The checks of `distinit doctor`, which rank 0 runs on the surveys of all ranks.

#include "cli/doctor/diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "cli/placement.hpp"
#include "facts/network.hpp"
#include "plan/cores.hpp"
#include "plan/rendezvous.hpp"
#include "plan/threads.hpp"
#include "plan/visible_devices.hpp"
#include "runtime/rendezvous.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::counted;
using detail::RankFacts;
using detail::RankPlan;
using enum Urgency;

/// Collects findings, and merges those that differ only in the rank.
class DiagnosisList {
 public:
  void add(std::optional<int> rank, std::string check, Urgency severity, std::string message,
           std::string remedy) {
    const auto [entry, is_new] = index_.emplace(message + remedy, findings_.size());
    if (is_new) {
      findings_.push_back({std::move(check), severity, {}, std::move(message), std::move(remedy)});
    }
    if (rank) findings_[entry->second].ranks.push_back(*rank);
  }

  [[nodiscard]] std::vector<Diagnosis> findings() && {
    for (Diagnosis& finding : findings_) std::ranges::sort(finding.ranks);
    return std::move(findings_);
  }

 private:
  std::vector<Diagnosis> findings_;
  std::map<std::string, std::size_t> index_;
};

/// What is known about one rank. `local_ranks` are the ranks of its host, including itself.
struct RankView {
  const RankFacts& facts;
  const RankPlan& plan;
  const Survey& survey;
  const std::vector<int>& local_ranks;
  std::optional<detail::NarrowBinding> binding = narrow_binding(facts, local_ranks.size());

  [[nodiscard]] std::string variable(std::string_view name) const {
    return detail::variable(survey.variables, name).value_or("");
  }
};

/// NCCL's settings that ranks must agree on. Others, such as the interface, may differ by host.
constexpr std::array nccl_tunings{
    "NCCL_ALGO",          "NCCL_PROTO",         "NCCL_BUFFSIZE",       "NCCL_NTHREADS",
    "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS",       "NCCL_MAX_CTAS",
    "NCCL_P2P_DISABLE",   "NCCL_P2P_LEVEL",     "NCCL_SHM_DISABLE",    "NCCL_IB_DISABLE",
    "NCCL_NET",           "NCCL_NVLS_ENABLE",   "NCCL_COLLNET_ENABLE", "NCCL_CUMEM_ENABLE"};

void compare_ranks(const JobSurvey& job_survey, DiagnosisList& diagnoses) {
  std::map<std::string, std::vector<std::string>> by_trait;
  for (std::size_t rank = 0; rank < job_survey.surveys.size(); ++rank) {
    std::map<std::string, std::string> traits = job_survey.surveys[rank].traits;
    for (const char* name : nccl_tunings) {
      const auto value = detail::variable(job_survey.surveys[rank].variables, name);
      traits[name] = value ? detail::in_quotes(*value) : "unset";
    }
    for (const auto& [name, value] : traits) {
      by_trait.try_emplace(name, job_survey.surveys.size()).first->second[rank] = value;
    }
  }

  const detail::HostMap host_map = host_map_of(job_survey.placement);
  for (const auto& [name, by_rank] : by_trait) {
    std::set<std::string> values(by_rank.begin(), by_rank.end());
    values.erase("");
    if (values.size() < 2) continue;
    std::string remedy = "Install, or load the module of, one version on every host";
    if (name.starts_with("NCCL_")) {
      remedy = fmt::format("NCCL hangs on this: give all ranks one value, with mpirun -x {}", name);
    } else if (name.starts_with("CPU") || name.starts_with("GPU")) {
      remedy = "Their bits and speed may differ: ask for hosts of one kind (Slurm: --constraint)";
    }
    diagnoses.add(std::nullopt, name.starts_with("NCCL_") ? "nccl-settings" : "hosts-differ",
                  problem, fmt::format("ranks differ in {}\n  {}", name, host_map.fold(by_rank)),
                  remedy);
  }
}

const detail::GpuDevice* find_device(const detail::GpuFacts& facts, const std::string& uuid) {
  for (const detail::GpuDevice& gpu : facts.devices) {
    if (gpu.uuid == uuid) return &gpu;
    const auto slice = std::ranges::find(gpu.slices, uuid, &detail::GpuDevice::uuid);
    if (slice != gpu.slices.end()) return &*slice;
  }
  return nullptr;
}

void check_own_gpus(const RankView& view, const Placement& job, DiagnosisList& diagnoses) {
  // An idle GPU holds a few hundred MiB for the driver, and a large one more.
  constexpr std::uint64_t idle_bytes = 1U << 30U;
  const int rank = view.facts.rank;
  for (const Gpu& gpu : view.plan.gpu.devices) {
    const detail::GpuDevice* const device = find_device(view.facts.gpu, gpu.uuid);
    const std::uint64_t used = device != nullptr ? device->total_bytes - device->free_bytes : 0;
    if (used > std::max(idle_bytes, gpu.memory_bytes / 20)) {
      diagnoses.add(rank, "busy-gpu", problem,
                    fmt::format("{} is busy: {} of its {} MiB are in use", gpu.uuid, used >> 20U,
                                gpu.memory_bytes >> 20U),
                    "See who uses it with nvidia-smi, or take the emptiest GPUs with gpus=free");
    }
    const auto users = std::ranges::count_if(view.local_ranks, [&](int other) {
      return std::ranges::count(job.plans[other].gpu.devices, gpu.uuid, &Gpu::uuid) > 0;
    });
    if (users > 1) {
      diagnoses.add(rank, "shared-gpu", problem,
                    fmt::format("GPU {} is shared by {} ranks, and NCCL refuses that",
                                gpu.uuid.substr(gpu.uuid.starts_with("GPU-") ? 4 : 0), users),
                    "Start one rank for each GPU");
    }
  }
}

void check_hidden_gpus(const RankView& view, const Placement& job, DiagnosisList& diagnoses) {
  const detail::GpuFacts& gpu_facts = view.facts.gpu;
  const int rank = view.facts.rank;
  if (options_of(view.facts.settings).gpus == "none") return;
  if (!gpu_facts.devices.empty() && gpu_facts.inherited && visible_gpus(gpu_facts).empty()) {
    diagnoses.add(rank, "hidden-gpu", problem,
                  fmt::format("the host has {}, but CUDA_VISIBLE_DEVICES is {}, which shows none",
                              counted(gpu_facts.devices.size(), "GPU"),
                              detail::in_quotes(*gpu_facts.inherited)),
                  "Unset or correct it; to run on the CPU on purpose, set gpus=none");
  }

  const auto is_inaccessible = [&](const Gpu& gpu) {
    return !gpu.pci_bus_id.empty() && find_device(gpu_facts, gpu.uuid) == nullptr;
  };
  const bool misses_a_peer =
      !view.plan.gpu.devices.empty() && gpu_facts.nvml_problem.empty() &&
      std::ranges::any_of(view.local_ranks, [&](int other) {
        return std::ranges::any_of(job.plans[other].gpu.devices, is_inaccessible);
      });
  const std::string remedy =
      "Ask for GPUs by the node, not by the task: in Slurm, --gpus-per-node or --gres=gpu:N in "
      "place of --gpus-per-task, or from 23.11 on add --gres-flags=allow-task-sharing";
  if (misses_a_peer) {
    diagnoses.add(
        rank, "hidden-gpu", problem,
        "a cgroup or container hides the GPUs of the host's other ranks, so NVLink may be "
        "lost: NCCL then goes through host memory, or fails",
        remedy);
  } else if (gpu_facts.blocked > 0) {
    diagnoses.add(
        rank, "hidden-gpu", note,
        fmt::format("a cgroup hides {} of the host; NVLink may be lost to ranks that use one",
                    counted(gpu_facts.blocked, "GPU")),
        remedy);
  }
}

void check_cpus(const RankView& view, DiagnosisList& diagnoses) {
  const detail::CpuFacts& cpu = view.facts.cpu;
  const int rank = view.facts.rank;
  const std::size_t cores = std::set(cpu.cores.begin(), cpu.cores.end()).size();
  if (const auto& binding = view.binding) {
    diagnoses.add(
        rank, "one-core", problem,
        fmt::format("bound to 1 of {} cores, which all its threads and data loaders have to share",
                    binding->machine_cores),
        fmt::format("Use {}", binding->remedy));
  }
  const auto quota = std::ranges::min_element(cpu.quotas, {}, &detail::CpuQuota::cpus);
  if (quota != cpu.quotas.end() && quota->cpus < static_cast<double>(cores)) {
    diagnoses.add(
        rank, "cpu-quota", note,
        fmt::format("a CPU quota allows {:.3g} of the {} visible cores", quota->cpus, cores),
        "distinit's thread counts keep within it; size data loaders to it too, or raise it");
  }
  const detail::ThreadPlan& threads = view.plan.threads;
  if (threads.intra_op > threads.budget) {
    diagnoses.add(rank, "too-many-threads", problem,
                  fmt::format("{} intra-op threads (from {}) for a share of {}", threads.intra_op,
                              threads.reason, counted(threads.budget, "core")),
                  fmt::format("Unset {}, or lower it to {}", threads.reason, threads.budget));
  }
}

void check_host_resources(const RankView& view, const Placement& job, DiagnosisList& diagnoses) {
  constexpr std::uint64_t enough_shm_bytes = 512U << 20U;
  const int rank = view.facts.rank;
  if (view.survey.free_shm_bytes < enough_shm_bytes) {
    diagnoses.add(
        rank, "small-shm", problem,
        fmt::format("/dev/shm has {} MiB free, and MPI, NCCL and data loaders all fill it",
                    view.survey.free_shm_bytes >> 20U),
        "Clear it, or give the container more: docker run --shm-size=8g, or --ipc=host");
  }
  if (view.survey.lacks_shared_memory) {
    diagnoses.add(rank, "no-shared-memory", note,
                  "the ranks of this host could not map shared memory, so their sums go through "
                  "MPI, with the same bits but more slowly",
                  "They need one PID namespace and user, /proc, and no low ulimit -f or -v");
  }
  std::set<int> cpus;
  for (const int other : view.local_ranks) {
    cpus.insert(job.plans[other].cpus.begin(), job.plans[other].cpus.end());
  }
  if (cpus.size() < view.local_ranks.size()) {
    diagnoses.add(rank, "too-many-ranks", note,
                  fmt::format("{} ranks oversubscribe {}", view.local_ranks.size(),
                              counted(cpus.size(), "hardware thread")),
                  "Start fewer ranks on a host, or ask for more CPUs");
  }
}

/// Nothing if the rank did not report its MPI.
std::optional<bool> uses_open_mpi(const Survey& survey) {
  const auto mpi = survey.traits.find("MPI version");
  if (mpi == survey.traits.end()) return std::nullopt;
  return mpi->second.starts_with("Open MPI");
}

void check_interfaces(const RankView& view, std::span<const Survey* const> hosts,
                      DiagnosisList& diagnoses) {
  // Comparing every pair would take long on a large job, and bridges are alike on all hosts.
  constexpr std::size_t max_compared = 256;
  std::set<std::string> clashing;
  for (const Survey* other : hosts.first(std::min(hosts.size(), max_compared))) {
    const auto common = detail::clashing_addresses(view.survey.addresses, other->addresses);
    clashing.insert(common.begin(), common.end());
  }
  const std::string included = view.variable("OMPI_MCA_btl_tcp_if_include");
  const std::string excluded = view.variable("OMPI_MCA_btl_tcp_if_exclude");
  std::erase_if(clashing, [&](const std::string& entry) {
    const auto is_in = [&](std::string_view list) {
      return std::ranges::count(detail::split(list, ','), detail::split(entry, ' ').front()) > 0;
    };
    return included.empty() ? is_in(excluded) : !is_in(included);
  });
  if (clashing.empty()) return;
  // Other MPIs, UCX and subnets may avoid the address too, but we cannot tell.
  const bool may_be_avoided = !uses_open_mpi(view.survey).value_or(true) ||
                              view.variable("OMPI_MCA_pml") == "ucx" ||
                              (included + excluded).find('/') != std::string::npos;
  diagnoses.add(view.facts.rank, "clashing-interface", may_be_avoided ? note : problem,
                fmt::format("other hosts have the address of {} too, so a connection to it never "
                            "leaves the host, and the job may hang",
                            fmt::join(clashing, " and ")),
                fmt::format("Exclude that interface: {}; for NCCL set NCCL_SOCKET_IFNAME",
                            detail::how_to_avoid(std::vector(clashing.begin(), clashing.end()))));
}

void check_host_name(const RankView& view, DiagnosisList& diagnoses) {
  const auto cause = detail::host_name_problem({view.survey.addresses, view.survey.named});
  if (!cause || !view.variable(detail::gloo_interface_variable).empty()) return;
  diagnoses.add(view.facts.rank, "loopback-host-name", note,
                fmt::format("the host's name {}, so Gloo would listen on loopback", *cause),
                fmt::format("exec --torch and init_process_group avoid this problem; for other "
                            "programs set {}, or correct /etc/hosts",
                            detail::gloo_interface_variable));
}

void check_ucx(const RankView& view, DiagnosisList& diagnoses) {
  // Only Open MPI falls back to another transport, and only if the user has not named one.
  const std::string transport = view.variable("OMPI_MCA_pml");
  if (!view.survey.ucx_lacks_threads || !uses_open_mpi(view.survey).value_or(false) ||
      (!transport.empty() && !transport.starts_with('^')) || transport == "^ucx") {
    return;
  }
  diagnoses.add(view.facts.rank, "ucx-without-threads", note,
                "UCX was built without support for threads, and distinit starts MPI with "
                "MPI_THREAD_MULTIPLE. So Open MPI does not use UCX, and may fall back to TCP",
                "Use a UCX that was configured with --enable-mt, or call MPI_Init_thread with "
                "MPI_THREAD_SERIALIZED before dist_init()");
}

/// Containers of one machine are separate hosts to MPI, and each plans with all the cores it sees.
void check_common_cores(const JobSurvey& job_survey, DiagnosisList& diagnoses) {
  const Placement& job = job_survey.placement;
  std::map<std::string, std::vector<int>> ranks_by_kernel;
  for (const RankFacts& facts : job.facts) {
    const std::string& kernel = job_survey.surveys[facts.rank].boot_id;
    if (!kernel.empty()) ranks_by_kernel[kernel].push_back(facts.rank);
  }
  for (const auto& [kernel, ranks] : ranks_by_kernel) {
    std::map<int, std::set<int>> hosts_by_cpu;
    std::size_t threads = 0;
    bool binds = false;
    for (const int rank : ranks) {
      for (const int cpu : job.plans[rank].cpus)
        hosts_by_cpu[cpu].insert(job.facts[rank].node_rank);
      threads += job.plans[rank].threads.intra_op;
      binds |= binds_cores(job.facts[rank]);
    }
    std::vector<int> common;
    std::set<int> cores;
    for (const auto& [cpu, hosts] : hosts_by_cpu) {
      if (hosts.size() > 1) common.push_back(cpu);
    }
    for (const int rank : ranks)
      cores.insert(job.facts[rank].cpu.cores.begin(), job.facts[rank].cpu.cores.end());
    if (common.empty() || (!binds && threads <= cores.size())) continue;
    for (const int rank : ranks) {
      diagnoses.add(
          rank, "shared-cores", note,
          fmt::format("these hosts are one machine, and each plans with CPUs {} as its own: "
                      "{} on {}",
                      detail::format_ranges(common), counted(threads, "thread"),
                      counted(cores.size(), "core")),
          "Give each container CPUs of its own or a CPU limit, or set intra_op_threads");
    }
  }
}

void check_mpi_init(const JobSurvey& job_survey, DiagnosisList& diagnoses) {
  // The quickest rank waited least for the others to be launched.
  const Survey& rank = *std::ranges::min_element(job_survey.surveys, {}, &Survey::mpi_init_seconds);
  const bool probes_absent_fabrics = uses_open_mpi(rank).value_or(false) &&
                                     !rank.variables.contains("OMPI_MCA_pml") &&
                                     std::ranges::none_of(job_survey.surveys, &Survey::has_fabric);
  const double slow_seconds = probes_absent_fabrics ? 0.2 : 10;
  if (rank.mpi_init_seconds < slow_seconds) return;
  diagnoses.add(
      std::nullopt, "slow-mpi-init", note,
      fmt::format("MPI_Init took {:.2f} s", rank.mpi_init_seconds),
      probes_absent_fabrics
          ? "Open MPI looks for fabrics that these hosts lack: use mpirun --mca pml ob1, "
            "and with version 5 also --mca btl self,sm,tcp"
          : "Check that host names resolve at once and that MPI's libraries are on a fast "
            "disk; with Open MPI, name the transport, as in --mca pml ucx");
}

}  // namespace

std::vector<Diagnosis> diagnose(const JobSurvey& job_survey) {
  const Placement& job = job_survey.placement;
  std::map<int, std::vector<int>> ranks_by_host;
  std::vector<const Survey*> hosts;
  for (const RankFacts& facts : job.facts) {
    if (!ranks_by_host.contains(facts.node_rank)) hosts.push_back(&job_survey.surveys[facts.rank]);
    ranks_by_host[facts.node_rank].push_back(facts.rank);
  }

  DiagnosisList diagnoses;
  compare_ranks(job_survey, diagnoses);
  for (const RankFacts& facts : job.facts) {
    const RankView view{facts, job.plans[facts.rank], job_survey.surveys[facts.rank],
                        ranks_by_host[facts.node_rank]};
    // Start-up's warnings include their remedies. `check_cpus` reports a narrow binding itself.
    for (const std::string& warning : view.plan.findings.warnings) {
      if (view.binding && warning == view.binding->warning()) continue;
      diagnoses.add(facts.rank, "start-up", problem, warning, "");
    }
    check_own_gpus(view, job, diagnoses);
    check_hidden_gpus(view, job, diagnoses);
    check_cpus(view, diagnoses);
    if (facts.rank != view.local_ranks.front()) continue;
    check_host_resources(view, job, diagnoses);
    check_interfaces(view, hosts, diagnoses);
    check_ucx(view, diagnoses);
    if (hosts.size() > 1) check_host_name(view, diagnoses);
  }
  check_common_cores(job_survey, diagnoses);
  check_mpi_init(job_survey, diagnoses);
  return std::move(diagnoses).findings();
}

}  // namespace distinit::cli

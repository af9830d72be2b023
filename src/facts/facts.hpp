#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options/settings.hpp"

// What one process can see, as plain data. Plans are made from this alone.

namespace distinit::detail {

/// What the launcher's variables say. They may be wrong, so MPI's values take precedence.
struct LauncherFacts {
  /// Empty without a launcher.
  std::string name{};
  bool starts_mpi = true;
  std::optional<int> rank{};
  std::optional<int> size{};
  std::optional<int> local_rank{};
  std::optional<int> local_size{};
  /// `distinit exec --mpi-program` has already given this rank the first so many visible GPUs.
  std::optional<int> gpus_from_exec{};
};

enum class ComputeMode { shared, prohibited, exclusive };

/// A whole GPU, or one MIG device of it.
struct GpuDevice {
  std::string uuid{};
  std::string pci_bus_id{};
  std::string name{};
  std::uint64_t total_bytes = 0;
  std::uint64_t free_bytes = 0;
  ComputeMode compute_mode = ComputeMode::shared;
  /// With MIG on, only the slices can be used.
  bool is_partitioned = false;
  std::vector<GpuDevice> slices{};
  /// NVML's error, if it did not report the memory. Both sizes are then 0.
  std::string memory_problem{};
  /// Queries that never fail on a healthy GPU but failed on this one, each with NVML's error.
  std::vector<std::string> faults{};
};

struct GpuFacts {
  /// CUDA_VISIBLE_DEVICES as it was inherited.
  std::optional<std::string> inherited{};
  /// CUDA_DEVICE_ORDER is PCI_BUS_ID.
  bool counts_in_pci_order = false;
  /// The GPUs that this process may open, in PCI order.
  std::vector<GpuDevice> devices{};
  /// How many more NVML counts but may not open, as under a device cgroup.
  int blocked = 0;
  /// NVML's error for each further GPU that it counts but fails to open.
  std::vector<std::string> unreadable{};
  /// The pipe folder of an MPS daemon has its control pipe. Only checked if a GPU is in exclusive
  /// compute mode.
  bool has_mps = false;
  /// Why NVML does not work although there is a driver. Then `devices` is empty.
  std::string nvml_problem{};
  /// Without NVML and without an inherited list: the number of devices that CUDA counts.
  int counted_by_cuda = 0;
};

struct CpuQuota {
  /// Equal for processes that share the quota.
  std::string group;
  double cpus = 0;
};

struct CpuFacts {
  /// The hardware threads in the affinity mask, ascending.
  std::vector<int> cpus{};
  /// For each of them, its core, named by that core's lowest hardware thread.
  std::vector<int> cores{};
  /// The hardware threads of the whole machine.
  int machine_cpus = 0;
  /// Of the process's cgroup and its ancestors.
  std::vector<CpuQuota> quotas{};
  std::optional<std::string> omp_num_threads{};
};

struct NumaNode {
  int number = 0;
  /// The hardware threads of each core. Neighbouring cores share the most cache.
  std::vector<std::vector<int>> cores{};
};

struct GpuSlot {
  std::string pci_bus_id{};
  /// The numbers of the nearest ones.
  std::vector<int> numa_nodes{};
};

/// The whole machine, whatever part of it a rank may use.
struct Topology {
  std::vector<NumaNode> numa_nodes{};
  std::vector<GpuSlot> gpus{};
  /// The hardware threads of a hybrid processor's slower cores, ascending.
  std::vector<int> efficiency_cpus{};
  /// Why it could not be read.
  std::string problem{};
};

struct RankFacts {
  int rank = 0;
  int job_size = 1;
  int node_rank = 0;
  std::string host{};
  Settings settings{};
  LauncherFacts launcher{};
  GpuFacts gpu{};
  CpuFacts cpu{};
  /// Slow to read, so only a host's first rank has it, and only when it is needed.
  std::optional<Topology> topology{};
  /// Breaks ties among equally empty GPUs. It does not depend on the seed, so that concurrent jobs
  /// pick different GPUs.
  std::uint32_t tie_breaker = 0;
};

}  // namespace distinit::detail

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options/settings.hpp"

// What one rank finds out about its launcher, GPUs and CPUs, as plain data. The planners in
// src/plan read nothing else, so a plan can be made from saved facts on another machine.

namespace distinit::detail {

/// What the launcher's variables say. They may be wrong, so MPI's values take precedence.
struct LauncherFacts {
  /// Empty without a launcher.
  std::string name{};
  /// False for a launcher such as torchrun, which does not connect its processes for MPI.
  bool starts_mpi = true;
  std::optional<int> rank{};
  std::optional<int> size{};
  std::optional<int> local_rank{};
  std::optional<int> local_size{};
  /// If set, `distinit exec --mpi-program` has already assigned this many GPUs to the rank. They
  /// are the first of its visible GPUs.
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
  /// Whether CUDA_DEVICE_ORDER is PCI_BUS_ID.
  bool counts_in_pci_order = false;
  /// The GPUs that this process may open, in PCI order, as NVIDIA's management library NVML lists
  /// them.
  std::vector<GpuDevice> devices{};
  /// The number of further GPUs that this process may not open, as under a device cgroup.
  int blocked = 0;
  /// NVML's error for each further GPU that it counts but fails to open.
  std::vector<std::string> unreadable{};
  /// Whether a daemon of CUDA's Multi-Process Service seems to run, which lets ranks share an
  /// exclusive GPU. It is only checked if a GPU is in exclusive compute mode.
  bool has_mps = false;
  /// Why NVML does not work although there is a driver. Then `devices` is empty.
  std::string nvml_problem{};
  /// The number of devices that CUDA counts. It is only set if NVML fails and no list was
  /// inherited.
  int counted_by_cuda = 0;
};

struct CpuQuota {
  /// Identifies the cgroup. It is equal for processes that share the quota.
  std::string group;
  double cpus = 0;
};

struct CpuFacts {
  /// The hardware threads in the affinity mask, ascending.
  std::vector<int> cpus{};
  /// The core of each of `cpus`. A core is identified by its lowest hardware thread.
  std::vector<int> cores{};
  /// The number of hardware threads in the whole machine.
  int machine_cpus = 0;
  /// The quotas of the process's cgroup and its ancestors.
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
  /// The numbers of the NUMA nodes nearest to the GPU.
  std::vector<int> numa_nodes{};
};

/// The layout of the whole machine, including the parts that a rank may not use.
struct Topology {
  std::vector<NumaNode> numa_nodes{};
  std::vector<GpuSlot> gpus{};
  /// The hardware threads of a hybrid processor's slower cores, ascending.
  std::vector<int> efficiency_cpus{};
  /// Why the topology could not be read. It is empty on success.
  std::string problem{};
};

/// Everything that one rank sends to the first rank of its host, which plans for all of them.
struct RankFacts {
  int rank = 0;
  int job_size = 1;
  int node_rank = 0;
  std::string host{};
  Settings settings{};
  LauncherFacts launcher{};
  GpuFacts gpu{};
  CpuFacts cpu{};
  /// The topology is slow to read, so only a host's first rank has it, and only if a rank binds
  /// cores.
  std::optional<Topology> topology{};
  /// Breaks ties among equally empty GPUs. It does not depend on the seed, so that concurrent jobs
  /// pick different GPUs.
  std::uint32_t tie_breaker = 0;
};

}  // namespace distinit::detail

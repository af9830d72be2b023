#pragma once

#include <mpi.h>

#include <cstdint>
#include <distinit/group.hpp>
#include <distinit/options.hpp>
#include <string>
#include <vector>

// GCC would warn that the result of `dist_init({...})` may refer to its temporary argument.
#if __has_cpp_attribute(gnu::no_dangling)
#define DISTINIT_NO_DANGLING [[gnu::no_dangling]]
#else
#define DISTINIT_NO_DANGLING
#endif

namespace distinit {

/// A GPU that this rank was given.
struct Gpu {
  /// "GPU-..." or "MIG-...". Without a working NVML, it is the entry of CUDA_VISIBLE_DEVICES.
  std::string uuid;
  /// Such as "0000:3b:00.0". Without a working NVML, this, `name` and `memory_bytes` are empty or
  /// 0.
  std::string pci_bus_id;
  std::string name;
  std::uint64_t memory_bytes = 0;
  /// The bytes that `gpu_memory_limit` allows on this GPU; 0 is no limit.
  std::uint64_t memory_limit_bytes = 0;
  /// CUDA's device number for this GPU in this process.
  int ordinal = 0;
};

/// The result of `dist_init()`: this rank's place in the job, and its seeds, GPUs and threads. It
/// never changes, and no accessor communicates. A `Context` is also the `Group` of all ranks, so
/// every collective takes it.
class Context : public Group {
 public:
  explicit Context(detail::Job& job) noexcept;

  /// Lets your own function that takes a `Context` run on a group. `rank()`, `size()`, `comm()`,
  /// `split()` and the collectives are then the group's, and everything else is the job's. Throws
  /// for an empty group.
  Context(const Group& group);  // NOLINT(google-explicit-constructor)
  /// A group cannot be assigned to a context, which would change what `dist_init()` returns.
  Context& operator=(const Group&) = delete;

  /// All ranks of the job.
  [[nodiscard]] Group world() const noexcept;
  /// The ranks of this host.
  [[nodiscard]] Group local() const noexcept;
  /// The ranks with this local rank.
  [[nodiscard]] Group cross() const noexcept;

  /// This rank's number among the ranks of its host.
  [[nodiscard]] int local_rank() const noexcept;
  [[nodiscard]] int local_size() const noexcept;
  /// Hosts are numbered by their lowest rank.
  [[nodiscard]] int node_rank() const noexcept;
  [[nodiscard]] int node_count() const noexcept;
  /// This rank's number among the ranks with the same local rank, as in Horovod. If hosts have
  /// different numbers of ranks, it is not the host's number.
  [[nodiscard]] int cross_rank() const noexcept;
  [[nodiscard]] int cross_size() const noexcept;
  [[nodiscard]] const std::string& host() const noexcept;

  /// The same on every rank.
  [[nodiscard]] std::uint64_t master_seed() const noexcept;
  /// This rank's own seed, derived from the master seed as `seed_derivation` says.
  [[nodiscard]] std::uint64_t seed() const noexcept;

  /// This rank's GPUs. It is empty if the rank runs on the CPU.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<Gpu>& gpus() const noexcept;
  /// The operating system's numbers of the hardware threads that this rank may use.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<int>& cpus() const noexcept;
  [[nodiscard]] int intra_op_threads() const noexcept;
  [[nodiscard]] int inter_op_threads() const noexcept;

  /// The options in force. Every field has a value, except perhaps `trace` and `stop_signals`.
  [[nodiscard]] const Options& options() const noexcept;
  /// The warnings that start-up gave on this rank.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<std::string>& warnings() const noexcept;

  /// The same as `local().comm()` and `cross().comm()`.
  [[nodiscard]] MPI_Comm local_comm() const noexcept;
  [[nodiscard]] MPI_Comm cross_comm() const noexcept;

  /// Not part of the public API.
  [[nodiscard]] detail::Job& job() const noexcept { return *job_; }
};

/// Collective. Gives this rank its GPUs, seed and thread counts, and starts MPI unless it is
/// running. A bad option on one rank throws on all ranks. It is safe from several threads.
///
/// Later calls return the same context. If they ask for other options, they warn; if they ask for
/// another value of `portable`, they throw.
DISTINIT_NO_DANGLING Context& dist_init(const Options& options = {});

/// The same for the ranks of `comm`, in an MPI that is already running.
DISTINIT_NO_DANGLING Context& dist_init(const Options& options, MPI_Comm comm);

/// The same with options from a command line. Flags and `DISTINIT_*` variables override your
/// program's `defaults`.
DISTINIT_NO_DANGLING Context& dist_init(const Flags& flags, const Options& defaults);

/// Collective. Waits for the other ranks, without a deadline, and ends MPI if `dist_init()` started
/// it. Leaving `main` or calling `MPI_Finalize` does the same, so few programs need this call.
void dist_finalize();

/// The library's version, such as "0.3.0".
[[nodiscard]] const char* version() noexcept;

}  // namespace distinit

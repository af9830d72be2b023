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
  /// "GPU-..." or "MIG-...". Without a working NVML, the inherited entry itself.
  std::string uuid;
  /// Such as "0000:3b:00.0". This and the next two are empty or 0 without a working NVML.
  std::string pci_bus_id;
  std::string name;
  std::uint64_t memory_bytes = 0;
  /// The bytes that `gpu_memory_limit` allows on this GPU; 0 is no limit.
  std::uint64_t memory_limit_bytes = 0;
  /// The number by which CUDA knows it in this process.
  int ordinal = 0;
};

/// What `dist_init()` settled for this rank. It never changes, and no accessor communicates. It is
/// also a group: that of all ranks, unless it was converted from another.
class Context : public Group {
 public:
  explicit Context(detail::Job& job) noexcept;

  /// Lets a group pass wherever a context is taken. `rank()`, `size()`, `comm()`, `split()` and the
  /// collectives are then the group's, and all else stays the job's. Throws if it is no group.
  Context(const Group& group);  // NOLINT(google-explicit-constructor)
  /// A group cannot be assigned to a context, which would change what `dist_init()` returns.
  Context& operator=(const Group&) = delete;

  // Not just inherited, so that `&Context::rank` has the same type as `&Context::local_rank`.
  [[nodiscard]] int rank() const noexcept { return Group::rank(); }
  [[nodiscard]] int size() const noexcept { return Group::size(); }
  [[nodiscard]] MPI_Comm comm() const noexcept { return Group::comm(); }

  /// All ranks of the job.
  [[nodiscard]] Group world() const noexcept;
  /// The ranks of this host.
  [[nodiscard]] Group local() const noexcept;
  /// The ranks with this local rank.
  [[nodiscard]] Group cross() const noexcept;

  /// Among the ranks of this host.
  [[nodiscard]] int local_rank() const noexcept;
  [[nodiscard]] int local_size() const noexcept;
  /// Hosts are numbered by their lowest rank.
  [[nodiscard]] int node_rank() const noexcept;
  [[nodiscard]] int node_count() const noexcept;
  /// Among the ranks with this local rank, as in Horovod. On uneven hosts it is no host number.
  [[nodiscard]] int cross_rank() const noexcept;
  [[nodiscard]] int cross_size() const noexcept;
  [[nodiscard]] const std::string& host() const noexcept;

  /// The same on every rank.
  [[nodiscard]] std::uint64_t master_seed() const noexcept;
  /// This rank's own, as `seed_derivation` says.
  [[nodiscard]] std::uint64_t seed() const noexcept;

  /// Empty on the CPU.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<Gpu>& gpus() const noexcept;
  /// The operating system's numbers of the hardware threads that this rank may use.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<int>& cpus() const noexcept;
  [[nodiscard]] int intra_op_threads() const noexcept;
  [[nodiscard]] int inter_op_threads() const noexcept;

  /// The options in force. Every field is set but `trace` and `stop_signals`, which may not be.
  [[nodiscard]] const Options& options() const noexcept;
  /// What start-up warned of on this rank.
  [[nodiscard]] DISTINIT_VECTOR_ABI const std::vector<std::string>& warnings() const noexcept;

  /// The same as `local().comm()` and `cross().comm()`.
  [[nodiscard]] MPI_Comm local_comm() const noexcept;
  [[nodiscard]] MPI_Comm cross_comm() const noexcept;

  /// Not part of the public API.
  [[nodiscard]] detail::Job& job() const noexcept { return *job_; }
};

/// Collective. Gives this rank its GPUs, seed and thread counts, and starts MPI unless it runs.
/// Only the first call does anything: later ones return the same context, with a warning if they
/// ask for something else, or an error if that is `portable`. Safe from several threads. A bad
/// option on one rank throws on all.
DISTINIT_NO_DANGLING Context& dist_init(const Options& options = {});

/// The same for the ranks of `comm`, in an MPI that is already running.
DISTINIT_NO_DANGLING Context& dist_init(const Options& options, MPI_Comm comm);

/// The same from a command line. `defaults` are your program's: flags and variables beat them.
DISTINIT_NO_DANGLING Context& dist_init(const Flags& flags, const Options& defaults);

/// Collective. Waits for the other ranks, without a deadline, and ends MPI if `dist_init()` started
/// it. Leaving `main` or calling `MPI_Finalize` does the same, so few programs need this call.
void dist_finalize();

/// The library's version, such as "0.3.0".
[[nodiscard]] const char* version() noexcept;

}  // namespace distinit

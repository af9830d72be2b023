#pragma once

#include <mpi.h>

#include <memory>

#include "support/hidden.hpp"
#include "transport/comm.hpp"
#include "transport/host_memory.hpp"
#include "transport/roster.hpp"

namespace distinit::detail {

/// The ranks of a job, sorted into hosts. Hosts are MPI's shared-memory groups, never their names.
///
/// Every release makes the same MPI calls here, so that ranks with different versions get as far as
/// the first collective, which names them.
class Connection {
 public:
  /// Collective over `parent`.
  DISTINIT_HIDDEN explicit Connection(MPI_Comm parent);

  [[nodiscard]] MPI_Comm parent() const { return parent_; }
  /// The program's.
  [[nodiscard]] const Comm& world() const { return world_; }
  [[nodiscard]] const Comm& local() const { return local_; }
  [[nodiscard]] const Comm& cross() const { return cross_; }
  /// Carries distinit's own traffic, of all groups. It returns its errors.
  [[nodiscard]] MPI_Comm traffic() const { return traffic_.handle; }

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] int node_rank() const { return roster_.host_of[world_.rank]; }
  [[nodiscard]] int node_count() const { return static_cast<int>(roster_.host_names.size()); }
  /// This host's ranks outnumber their CPUs.
  [[nodiscard]] bool is_oversubscribed() const { return is_oversubscribed_; }

  /// Collective. The world's; null on all ranks of a host if one cannot map it.
  [[nodiscard]] std::unique_ptr<HostMemory> share_host_memory(int rounds) const;

  /// The program's communicators then treat errors as their parent does, or return them.
  void inherit_error_handler() const;
  void return_errors() const;

  /// Collective. Frees the communicators; the ranks and sizes stay.
  void close();

 private:
  DISTINIT_HIDDEN void set_error_handler(MPI_Errhandler handler) const;

  MPI_Comm parent_;
  Comm world_;
  Comm local_;
  Comm cross_;
  Comm traffic_;
  bool is_oversubscribed_;
  Roster roster_;
};

}  // namespace distinit::detail

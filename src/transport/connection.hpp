#pragma once

#include <mpi.h>

#include "support/hidden.hpp"
#include "transport/comm.hpp"
#include "transport/host_map.hpp"

namespace distinit::detail {

/// Collective. Throws on all ranks unless they pass the same `version`, such as 10203 for 1.2.3.
void require_same_version(const Comm& comm, int version);

/// The MPI communicators of a job, and the host of each rank. A host is a set of ranks that MPI
/// says can share memory; host names are used only in messages. The program gets `world`, `local`
/// and `cross` for its own MPI calls, and distinit's messages after start-up travel on `traffic`.
class Connection {
 public:
  /// Collective over `parent`.
  DISTINIT_HIDDEN explicit Connection(MPI_Comm parent);

  [[nodiscard]] MPI_Comm parent() const { return parent_; }
  /// The communicators that the program may use.
  [[nodiscard]] const Comm& world() const { return world_; }
  [[nodiscard]] const Comm& local() const { return local_; }
  [[nodiscard]] const Comm& cross() const { return cross_; }
  /// Carries distinit's own messages, for all groups. MPI returns errors on it and does not abort.
  [[nodiscard]] MPI_Comm traffic() const { return traffic_.handle; }

  [[nodiscard]] const HostMap& host_map() const { return host_map_; }
  [[nodiscard]] int node_rank() const { return host_map_.host_of[world_.rank]; }
  [[nodiscard]] int node_count() const { return static_cast<int>(host_map_.host_names.size()); }
  /// Whether this host has more ranks than CPUs for them.
  [[nodiscard]] bool is_oversubscribed() const { return is_oversubscribed_; }

  /// Gives the program's communicators the error handler of their parent.
  void inherit_error_handler() const;
  /// Makes MPI return errors on the program's communicators.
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
  HostMap host_map_;
};

}  // namespace distinit::detail

#pragma once

#include <mpi.h>

#include <optional>
#include <string>

#include "collective/channel.hpp"

namespace distinit::detail {

/// Starts MPI unless it runs, and returns whether it had to.
bool start_mpi();

[[nodiscard]] bool is_mpi_running();

/// For a job that ends without MPI_Finalize. Open MPI's launcher removes the job's files in
/// /dev/shm, but not on a host that it cannot reach.
void remove_mpi_segments();

/// Such as "Open MPI v4.1.4". It can be asked before MPI starts.
[[nodiscard]] std::string mpi_name();

/// Where a rank stands in one communicator.
struct Place {
  MPI_Comm comm = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
};

/// The ranks of a job, sorted into hosts. Hosts are MPI's shared-memory groups, never their names.
class Connection {
 public:
  /// Collective over `parent`.
  explicit Connection(MPI_Comm parent);

  [[nodiscard]] MPI_Comm parent() const { return parent_; }
  [[nodiscard]] const Place& world() const { return world_; }
  [[nodiscard]] const Place& local() const { return local_; }
  [[nodiscard]] const Place& cross() const { return cross_; }
  [[nodiscard]] int node_rank() const { return channel_->roster().host_of[world_.rank]; }
  [[nodiscard]] int node_count() const {
    return static_cast<int>(channel_->roster().host_names.size());
  }
  [[nodiscard]] Channel& channel() { return *channel_; }

  /// For the communicators that the program gets.
  void set_error_handler(MPI_Errhandler handler) const;

  /// Collective. Frees the communicators; the ranks and sizes stay.
  void close();

 private:
  MPI_Comm parent_;
  Place world_;
  Place local_;
  Place cross_;
  Place private_;
  std::optional<Channel> channel_;
};

}  // namespace distinit::detail

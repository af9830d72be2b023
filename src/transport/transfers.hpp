#pragma once

#include <mpi.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// The sends and receives that a rank has started. A result of `int` is MPI's error code.
class Transfers {
 public:
  explicit Transfers(MPI_Comm comm) : comm_(comm) {}

  /// Of less than 2 GiB.
  [[nodiscard]] int send(int peer, int tag, std::span<const std::byte> bytes);
  [[nodiscard]] int receive(int peer, int tag, std::span<std::byte> bytes);

  /// Forgets the transfers once all are complete.
  [[nodiscard]] int test();
  [[nodiscard]] bool empty() const { return requests_.empty(); }

  /// Has MPI advance all that it is doing, for the program too.
  void poll_mpi() const;

  /// Takes the buffers back from MPI. A large transfer that the peer has stopped serving cannot be
  /// cancelled, and stays.
  void cancel();

 private:
  MPI_Comm comm_;
  std::vector<MPI_Request> requests_;
  std::vector<MPI_Status> statuses_;
};

[[nodiscard]] std::string mpi_error_text(int code);

/// Whether the running MPI was started with less than MPI_THREAD_SERIALIZED.
[[nodiscard]] bool needs_main_thread();

/// Throws on any thread but the one that started MPI.
void refuse_off_main_thread(std::string_view call);

}  // namespace distinit::detail

#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <vector>

namespace distinit::detail {

/// Sends and receives that a rank has started and waits for together.
class Transfers {
 public:
  explicit Transfers(MPI_Comm comm) : comm_(comm) {}

  /// Of any size; an empty one is left out. Those with one peer and tag pair up in order.
  void send(int peer, int tag, std::span<const std::byte> bytes);
  void receive(int peer, int tag, std::span<std::byte> bytes);

  /// MPI's own collectives, which must not be cancelled.
  void start_barrier();
  void start_sum(std::span<std::int64_t> values);

  /// Whether all are complete, and so forgotten. Never after an error or `cancel`.
  [[nodiscard]] bool test() { return test_first(started()); }
  /// How many have ever been started, and the same test for the first `count` of those.
  [[nodiscard]] std::uint64_t started() const { return forgotten_ + requests_.size(); }
  [[nodiscard]] bool test_first(std::uint64_t count);
  [[nodiscard]] bool empty() const { return requests_.empty(); }
  /// MPI's code for the first failure, or MPI_SUCCESS.
  [[nodiscard]] int error() const { return error_; }

  /// Has MPI advance all that it is doing, for the program too.
  void poll_mpi() const;

  /// Takes the buffers back from MPI. A large transfer that the peer has stopped serving cannot be
  /// cancelled, and stays. Returns whether none has.
  [[nodiscard]] static bool cancel(const std::set<Transfers*>& all);

 private:
  [[nodiscard]] MPI_Request* new_request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }
  void note(int code);
  void test_oldest(std::size_t count);

  MPI_Comm comm_;
  std::vector<MPI_Request> requests_;
  std::uint64_t forgotten_ = 0;
  std::vector<MPI_Status> statuses_;
  int error_ = MPI_SUCCESS;
};

}  // namespace distinit::detail

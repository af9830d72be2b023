#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <vector>

namespace distinit::detail {

/// A set of non-blocking MPI requests that a rank has started, and tests together. Only `cancel`
/// waits: the owner polls `test`. The first MPI error is kept in `error`, and after it the set
/// never completes.
class Transfers {
 public:
  explicit Transfers(MPI_Comm comm) : comm_(comm) {}

  /// Start a transfer of any size. An empty one is skipped. Transfers with the same peer and tag
  /// match in order.
  void send(int peer, int tag, std::span<const std::byte> bytes);
  void receive(int peer, int tag, std::span<std::byte> bytes);

  /// These two start MPI's own collectives, which must not be cancelled.
  void start_barrier();
  void start_sum(std::span<std::int64_t> values);

  /// Whether all transfers are complete. It is always false after an error or `cancel`.
  [[nodiscard]] bool test() { return test_first(started()); }
  /// How many requests have ever been started.
  [[nodiscard]] std::uint64_t started() const { return completed_ + requests_.size(); }
  /// Whether the first `count` of all those requests are complete.
  [[nodiscard]] bool test_first(std::uint64_t count);
  [[nodiscard]] bool empty() const { return requests_.empty(); }
  /// MPI's code for the first failure, or MPI_SUCCESS.
  [[nodiscard]] int error() const { return error_; }

  /// Lets MPI advance all its transfers, including the program's own.
  void poll_mpi() const;

  /// Cancels the transfers, so that MPI no longer uses their buffers. MPI cannot cancel a large
  /// transfer that the peer has stopped serving halfway. This waits briefly, and returns whether
  /// all transfers have ended. If not, the buffers must never be freed.
  [[nodiscard]] static bool cancel(const std::set<Transfers*>& all);

 private:
  [[nodiscard]] MPI_Request* new_request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }
  void note_error(int code);
  void test_oldest(std::size_t count);

  MPI_Comm comm_;
  std::vector<MPI_Request> requests_;
  /// The number of completed requests that have been removed from `requests_`.
  std::uint64_t completed_ = 0;
  std::vector<MPI_Status> statuses_;
  int error_ = MPI_SUCCESS;
};

}  // namespace distinit::detail

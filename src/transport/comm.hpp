#pragma once

#include <mpi.h>

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/hidden.hpp"

namespace distinit::detail {

/// An MPI communicator, with this rank's number in it. The collectives here exchange strings
/// through MPI's own blocking calls, which have no deadline. So they are meant for start-up, which
/// has a deadline as a whole.
struct Comm {
  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
  /// Set for a communicator that `split` or `subset` has made. The program may free such a
  /// communicator, and MPI may then reuse the handle.
  std::shared_ptr<std::atomic<bool>> was_freed{};

  [[nodiscard]] bool is_valid() const {
    return handle != MPI_COMM_NULL && !(was_freed && *was_freed);
  }

  [[nodiscard]] DISTINIT_HIDDEN static Comm of(MPI_Comm handle);

  /// The new communicator gets this one's error handler. Returns nothing if MPI cannot make it, and
  /// a null handle for the color MPI_UNDEFINED.
  [[nodiscard]] std::optional<Comm> split(int color, int key) const;
  /// The same, but only `ranks` make the call. `tag` distinguishes the calls of several threads.
  [[nodiscard]] std::optional<Comm> subset(std::span<const int> ranks, int tag) const;
  void free();

  /// Replaces `text` with rank 0's.
  void broadcast(std::string& text) const;
  /// Returns all ranks' texts on rank 0, and an empty list on the others.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text) const;
  [[nodiscard]] std::vector<std::string> all_gather(std::string_view text) const;
  /// Rank 0 passes a text for each rank, and each rank gets its own.
  [[nodiscard]] std::string scatter(const std::vector<std::string>& texts) const;
};

}  // namespace distinit::detail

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

/// An MPI communicator and this rank's place in it. Its collectives are MPI's own and have no
/// deadline, so they are for start-up, which `InitTimeout` limits.
struct Comm {
  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
  /// For one that `split` made. The program may free it, and MPI may then reuse the handle.
  std::shared_ptr<std::atomic<bool>> was_freed{};

  [[nodiscard]] bool is_valid() const {
    return handle != MPI_COMM_NULL && !(was_freed && *was_freed);
  }

  [[nodiscard]] DISTINIT_HIDDEN static Comm of(MPI_Comm handle);

  /// The new communicator treats errors as this one does. Nothing if MPI cannot make it; a null
  /// handle for the color MPI_UNDEFINED.
  [[nodiscard]] std::optional<Comm> split(int color, int key) const;
  /// The same for a call that only `ranks` make. `tag` tells apart those of several threads.
  [[nodiscard]] std::optional<Comm> subset(std::span<const int> ranks, int tag) const;
  void free();

  /// From rank 0.
  void broadcast(std::string& text) const;
  /// To rank 0.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text) const;
  [[nodiscard]] std::vector<std::string> all_gather(std::string_view text) const;
  /// From rank 0, which has a text for each rank.
  [[nodiscard]] std::string scatter(const std::vector<std::string>& texts) const;
};

}  // namespace distinit::detail

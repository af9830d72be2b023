#pragma once

#include <optional>
#include <string>
#include <vector>

#include "facts/facts.hpp"

// Starts MPI in a process that torchrun, or a launcher like it, has started. Such a launcher knows
// nothing of MPI, so distinit does what MPI's own launcher would: it answers MPICH's start-up
// protocol, and it ends all ranks when one is lost. `src/bootstrap` has the parts.

namespace distinit::detail {

/// Collective. Waits for all ranks without a limit of its own, and then starts MPI. The wait
/// ends early if `check_interrupt` throws.
void start_mpi_under_torch_launcher(const RankFacts& facts, void (*check_interrupt)());

struct TorchArrivals {
  std::vector<int> missing{};
  /// What else may have kept them away, as a sentence, or empty.
  std::string other_cause{};
};

/// Who has not reached `dist_init()` yet. Returns nothing unless the call above has begun to wait.
[[nodiscard]] std::optional<TorchArrivals> torch_arrivals();

/// Call this after the ranks' last meeting. If they have met, the end of a rank no longer ends the
/// others. If not, this rank knows of the fault already, and says no more about it.
void leave_torch_launch(bool has_met);

/// Whether several ranks were started in this way.
[[nodiscard]] bool is_torch_launch();

}  // namespace distinit::detail

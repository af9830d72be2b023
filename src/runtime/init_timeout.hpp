#pragma once

#include <atomic>
#include <optional>

#include "facts/facts.hpp"
#include "runtime/deadline.hpp"

namespace distinit::detail {

enum class StartupPhase { gpu_driver, mpi_init, exchange, apply };

/// Enforces the option `init_timeout`: it ends the process unless it is destroyed in time. It uses
/// a thread, since MPI_Init and a stuck GPU driver can be neither polled nor interrupted. Its error
/// names the phase that was stuck, and the missing ranks if the launcher can tell. A timeout of 0
/// means no limit.
class InitTimeout {
 public:
  InitTimeout(Seconds timeout, const RankFacts& facts, StartupPhase phase);

  void enter(StartupPhase phase) { phase_ = phase; }

 private:
  std::atomic<StartupPhase> phase_;
  std::optional<DeadlineThread> thread_;
};

}  // namespace distinit::detail

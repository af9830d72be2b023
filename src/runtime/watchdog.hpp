#pragma once

#include <atomic>
#include <optional>

#include "collective/monitor.hpp"
#include "facts/facts.hpp"
#include "runtime/deadline.hpp"

namespace distinit::detail {

enum class Phase { gpu_driver, mpi_init, exchange, apply };

/// Ends the process if start-up outlasts `timeout`. It needs a thread, since MPI_Init and a stuck
/// GPU driver cannot be polled or interrupted. It asks the launcher which ranks are missing, but
/// does not depend on an answer.
class Watchdog {
 public:
  Watchdog(Seconds timeout, const RankFacts& facts, Phase phase);

  void enter(Phase phase) { phase_ = phase; }

 private:
  void watch(DeadlineThread& deadline) const;
  /// Returns false if start-up is over.
  [[nodiscard]] bool publish_arrival(DeadlineThread& deadline) const;
  /// Nothing if another rank reports the time-out.
  [[nodiscard]] std::optional<std::string> find_causes() const;

  Seconds timeout_;
  LauncherFacts launcher_;
  std::string host_;
  std::atomic<Phase> phase_;
  std::optional<DeadlineThread> thread_;
};

}  // namespace distinit::detail

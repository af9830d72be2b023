#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>

#include "corpus.hpp"
#include "settings.hpp"

namespace trainer {

/// Whether an action that repeats every `interval` steps is due after `step`. An interval of 0
/// means never.
[[nodiscard]] inline bool is_due(std::int64_t step, std::int64_t interval) {
  return interval > 0 && step % interval == 0;
}

/// Writes progress on stderr, on rank 0 only.
class ProgressPrinter {
 public:
  ProgressPrinter(const Settings& settings, int rank)
      : settings_(&settings), is_rank_zero_(rank == 0) {}

  void print_header(const Corpus& corpus, int ranks, const std::string& device,
                    std::int64_t steps_done) const;
  void begin_step() { began_ = Clock::now(); }
  void end_step(std::int64_t step, double loss, double gradient_norm);
  void validated(std::int64_t step, double loss) const;

  /// Prints the median time of the latest steps, without validation and saving.
  void print_summary() const;

 private:
  using Clock = std::chrono::steady_clock;

  const Settings* settings_;
  bool is_rank_zero_;
  Clock::time_point began_;
  std::deque<double> milliseconds_;
  double unreported_loss_ = 0;
  int unreported_steps_ = 0;
};

}  // namespace trainer

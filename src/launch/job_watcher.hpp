#pragma once

#include <csignal>
#include <functional>
#include <string>
#include <vector>

#include "launch/job_report.hpp"
#include "launch/supervisor.hpp"

namespace distinit::cli {

/// Runs launchers as children of this process, one job after another, and passes signals on to
/// them. The calling process must have only one thread.
class JobWatcher {
 public:
  /// It is called in a new process, which it replaces with a launcher.
  using Launch = std::function<void()>;

  struct Probe {
    Launch launch;
    /// If not, it gets little more time than the expected ones have needed.
    bool is_expected_to_answer = true;
  };

  JobWatcher();
  JobWatcher(const JobWatcher&) = delete;
  JobWatcher& operator=(const JobWatcher&) = delete;
  ~JobWatcher();

  /// Returns the job's exit status. Its events go into `report`, and its output is passed on.
  /// `on_first_step` is called when its training begins.
  int run(const Launch& launch, JobReport& report, const std::function<void()>& on_first_step);

  /// Runs several launchers at once, without output. Returns whether each has succeeded in time.
  [[nodiscard]] std::vector<bool> probe(const std::vector<Probe>& probes);

  /// Whether a signal has asked this process to end the job, or has asked the job to save and stop.
  [[nodiscard]] bool was_interrupted() const { return was_interrupted_; }
  [[nodiscard]] bool was_asked_to_stop() const { return was_interrupted_ || has_user_signal_; }

 private:
  /// Handles the pending signals. `child` gets them too, unless it is 0.
  void take_signals(pid_t child);

  Supervisor supervisor_;
  int signals_ = -1;
  bool was_interrupted_ = false;
  bool has_user_signal_ = false;
};

}  // namespace distinit::cli

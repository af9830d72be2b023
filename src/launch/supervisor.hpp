#pragma once

#include <sys/types.h>

#include <csignal>
#include <distinit/options.hpp>
#include <exception>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "support/environment.hpp"

namespace distinit::cli {

struct ChildCommand {
  std::vector<std::string> words;
  detail::Environment environment;
};

struct ChildEnd {
  /// 128 plus the number of a signal that ended it, as in a shell.
  int status = 0;
  bool timed_out = false;
  Seconds took{};
};

/// Thrown when a fatal signal arrives, so that destructors can clean up first.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}
  /// Ends this process by the signal, since only that makes a shell stop its script.
  void raise_again() const {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
  int signal;
};

/// Runs commands such as those of `check`, and then kills the processes that they leave on this
/// host.
///
/// While a supervisor exists, SIGINT, SIGTERM and similar signals are blocked. If one arrives,
/// `run` ends the command and throws `Interrupted`. The calling process must have only one thread.
class Supervisor {
 public:
  Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  /// Sends all output to `log`. A `limit` of zero is none.
  ChildEnd run(const ChildCommand& command, const std::filesystem::path& log, Seconds limit);

  /// Kills all processes that have started below this one since the supervisor was made.
  void kill_descendants() const;

 private:
  [[nodiscard]] pid_t start(ChildCommand command, const std::filesystem::path& log) const;

  sigset_t watched_{};
  sigset_t earlier_mask_{};
  /// A shell may have left us children of its own, such as the `tee` of `> >(tee log)`.
  std::set<pid_t> inherited_children_;
};

}  // namespace distinit::cli

#pragma once

#include <csignal>
#include <map>
#include <set>
#include <span>
#include <string>

#include "support/environment.hpp"

namespace distinit::cli {

/// A snapshot of what a process passes on through exec(): its environment, its open files, and its
/// blocked and ignored signals.
///
/// MPI changes all of these. So `distinit exec` takes the snapshot before it starts MPI, and the
/// user's program starts as if the launcher had started it directly.
class ProcessState {
 public:
  ProcessState();

  [[nodiscard]] const detail::Environment& environment() const { return environment_; }

  /// Replaces this process with `program`, in the saved state plus `variables`. Only returns by
  /// throwing.
  [[noreturn]] void exec(std::span<const std::string> program, detail::Environment variables) const;

 private:
  detail::Environment environment_;
  std::set<int> descriptors_;
  std::map<int, bool> ignores_signal_;
  sigset_t blocked_{};
};

}  // namespace distinit::cli

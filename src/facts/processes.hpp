#pragma once

#include <sys/types.h>
#include <sys/wait.h>

#include <filesystem>
#include <set>
#include <string>

#include "facts/files.hpp"
#include "support/environment.hpp"
#include "support/text.hpp"

// Reads the state of other processes from /proc, such as a launcher's and its children's.

namespace distinit::detail {

/// All fields keep their defaults for a process that no longer exists.
struct ProcessStatus {
  pid_t parent = 0;
  /// The process is suspended, as by Ctrl-Z or a debugger.
  bool is_stopped = false;
  /// All its threads have ended, and its parent has not collected its status yet.
  bool is_zombie = false;
};

[[nodiscard]] inline ProcessStatus status_of_process(pid_t process) {
  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
  constexpr std::size_t thread_count_field = 18;
  const std::string text = read_system_file("/proc/" + std::to_string(process) + "/stat");
  const auto fields = split(std::string_view(text).substr(text.rfind(')') + 1), ' ');
  if (fields.size() <= thread_count_field) return {};
  return {.parent = parse_number<pid_t>(fields[2]).value_or(0),
          .is_stopped = fields[1] == "T" || fields[1] == "t",
          .is_zombie = fields[1] == "Z" && fields[thread_count_field] == "1"};
}

/// 0 if the process has none, or is gone.
[[nodiscard]] inline pid_t parent_of_process(pid_t process) {
  return status_of_process(process).parent;
}

/// The variables with which the process was started. Empty if they may not be read.
[[nodiscard]] inline Environment environment_of_process(pid_t process) {
  const std::string text = read_system_file("/proc/" + std::to_string(process) + "/environ");
  Environment environment;
  for (const std::string_view entry : split(text, '\0')) {
    const std::size_t equals = entry.find('=');
    if (!entry.empty()) environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

[[nodiscard]] inline std::set<pid_t> children_of_process(pid_t parent) {
  std::set<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    const auto pid = parse_number<pid_t>(entry->path().filename().string());
    if (pid && parent_of_process(*pid) == parent) children.insert(*pid);
  }
  return children;
}

/// Converts `waitpid`'s status as a shell does: a child that a signal ended gives 128 plus the
/// signal.
[[nodiscard]] inline int exit_status_of(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

}  // namespace distinit::detail

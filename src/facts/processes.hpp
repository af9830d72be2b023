#pragma once

#include <sys/types.h>
#include <sys/wait.h>

#include <filesystem>
#include <set>
#include <string>

#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail {

/// 0 if the process has none, or is gone.
[[nodiscard]] inline pid_t parent_of_process(pid_t process) {
  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
  const std::string text = read_system_file("/proc/" + std::to_string(process) + "/stat");
  const auto fields = split(std::string_view(text).substr(text.rfind(')') + 1), ' ');
  return fields.size() > 2 ? parse_number<pid_t>(fields[2]).value_or(0) : 0;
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

/// What `waitpid` reports, as a shell would: 128 plus the number of a signal that ended the child.
[[nodiscard]] inline int exit_status_of(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

}  // namespace distinit::detail

#pragma once

#include <sys/types.h>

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

}  // namespace distinit::detail

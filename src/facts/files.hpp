#pragma once

#include <fstream>
#include <sstream>
#include <string>

namespace distinit::detail {

/// Returns the contents of a small file in /proc or /sys, or "" if it cannot be read.
[[nodiscard]] inline std::string read_system_file(const std::string& path) {
  const std::ifstream file(path);
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

}  // namespace distinit::detail

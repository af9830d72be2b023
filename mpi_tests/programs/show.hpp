#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <string>

/// Prints a line at once, since the rank may be killed before it exits.
inline void show(const std::string& words) {
  fmt::print("{}\n", words);
  std::fflush(stdout);
}

#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/launch.hpp"

namespace distinit::test {

/// The value of the word "key=value" on each line that has it, joined by blanks. Lines are sorted,
/// which puts up to ten lines that start with "rank=N" in order.
inline std::string column(const Outcome& outcome, const std::string& key) {
  std::vector<std::string> lines;
  std::istringstream text(outcome.out);
  for (std::string line; std::getline(text, line);) lines.push_back(' ' + line + ' ');
  std::ranges::sort(lines);

  std::string values;
  for (const std::string& line : lines) {
    const std::size_t word = line.find(' ' + key + '=');
    if (word == std::string::npos) continue;
    const std::size_t start = word + key.size() + 2;
    std::string value = line.substr(start, line.find(' ', start) - start);
    // A mock GPU is shown by its index.
    for (std::size_t at = 0; (at = value.find("GPU-0000000")) != std::string::npos;)
      value.replace(at, 40, "#" + value.substr(at + 11, 1));
    values += (values.empty() ? "" : " ") + (value.empty() ? "-" : value);
  }
  return values;
}

/// Runs programs/startup.cpp after `launcher`, with four mock GPUs, and expects `status`.
inline Outcome run_startup(const Words& launcher, const Words& arguments,
                           const Words& variables = {}, int status = 0) {
  Outcome outcome = run(launcher + Words{test_program("startup")} + arguments,
                        Words{"LD_LIBRARY_PATH=" + mock_folder("nvml")} + variables);
  INFO(outcome);
  REQUIRE(outcome.status == status);
  return outcome;
}

}  // namespace distinit::test

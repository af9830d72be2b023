#pragma once

#include <chrono>
#include <cstddef>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::test {

using Words = std::vector<std::string>;

[[nodiscard]] Words operator+(Words first, const Words& second);

struct Outcome {
  /// 128 plus the number of a signal that ended the command.
  int status = 0;
  bool timed_out = false;
  std::chrono::duration<double> took{};
  std::string out;
  std::string err;
};

/// For INFO(outcome).
std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

/// Runs `command` with `variables` ("NAME=value") set, and without the caller's DISTINIT_*, GPU and
/// thread variables. Past `limit` the command's process group is ended.
[[nodiscard]] Outcome run(const Words& command, const Words& variables = {},
                          std::chrono::seconds limit = std::chrono::seconds(240));

[[nodiscard]] std::size_t occurrences(std::string_view text, std::string_view part);

}  // namespace distinit::test

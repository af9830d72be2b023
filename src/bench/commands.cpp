// Times two shell commands against each other, for `distinit-bench --commands`.

#include <array>
#include <cstdio>
#include <cstdlib>

#include "bench/race.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::bench {
namespace {

/// Runs a shell command, and returns its stdout and stderr.
std::string output_of(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the user passes a shell command to time.
  FILE* const pipe = popen(("exec 2>&1; " + command).c_str(), "r");
  if (pipe == nullptr)
    detail::fail(ErrorKind::system, "cannot start a shell: {}", detail::system_message(errno));
  std::string output;
  std::array<char, 4096> block{};
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), pipe))
    output.append(block.data(), count);
  if (pclose(pipe) != 0)
    detail::fail_input("the command {} failed:\n{}", detail::in_quotes(command), output);
  return output;
}

double command_seconds(const std::string& command, const std::string& marker) {
  std::string output;
  const double whole = seconds_of([&] { output = output_of(command); });
  if (marker.empty()) return whole;
  const std::size_t at = output.rfind(marker);
  const double printed =
      at == std::string::npos ? 0 : std::strtod(&output[at + marker.size()], nullptr);
  if (printed <= 0)
    detail::fail_input("{} printed no time after {}", detail::in_quotes(command),
                       detail::in_quotes(marker));
  return printed / 1000;
}

}  // namespace

Row command_row(int rounds, const std::string& ours, const std::string& theirs,
                const std::string& marker) {
  return race(
      ours, theirs, rounds, [&] { return command_seconds(ours, marker); },
      [&] { return command_seconds(theirs, marker); });
}

}  // namespace distinit::bench

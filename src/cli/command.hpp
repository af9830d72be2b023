#pragma once

#include <cstdint>
#include <distinit/options.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace distinit::cli {

inline constexpr int exit_ok = 0;
/// Runs or ranks differ, or `doctor` found a problem.
inline constexpr int exit_found_problem = 1;
/// Bad usage, bad input, a command that failed to run, or nothing to compare.
inline constexpr int exit_unusable = 2;

/// A flag such as "--json", or a required positional argument such as "A". Subcommands describe
/// theirs as data, so that only command_line.cpp has to compile the parser.
struct Argument {
  std::string name;
  std::variant<bool*, std::optional<std::string>*, std::optional<int>*,
               std::optional<std::int64_t>*, std::optional<Seconds>*, std::vector<std::string>*>
      target;
  std::string help;
  /// What the help shows for the value, such as "FILE".
  std::string value_name{};
};

/// What a subcommand gets besides its own arguments.
struct Invocation {
  /// The library's flags, such as `--seed`.
  Flags flags;
  /// Whatever follows `--`, untouched.
  std::vector<std::string> program;
};

class Command {
 public:
  virtual ~Command() = default;

  /// Their targets are members of the command, and are filled before `run`.
  [[nodiscard]] virtual std::vector<Argument> arguments() = 0;

  /// Returns the exit status, or throws.
  [[nodiscard]] virtual int run(const Invocation& invocation) = 0;
};

}  // namespace distinit::cli

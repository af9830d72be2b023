#pragma once

#include <cstdint>
#include <distinit/options.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "report/exit_status.hpp"

namespace distinit::cli {

/// A flag such as "--json", or a required positional argument such as "A". Subcommands describe
/// theirs as data, so that only command_line.cpp has to compile the parser.
struct Argument {
  std::string name;
  /// Where the parser stores the value. A `double` is a tolerance, from 0 up to 1.
  std::variant<bool*, std::optional<std::string>*, std::optional<int>*,
               std::optional<std::int64_t>*, std::optional<double>*, std::optional<Seconds>*,
               std::vector<std::string>*>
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

/// One subcommand of `distinit`, such as `check`. commands.hpp lists them all.
class Command {
 public:
  virtual ~Command() = default;

  /// Each argument's target is a member of the command. The parser fills it before calling `run`.
  [[nodiscard]] virtual std::vector<Argument> arguments() = 0;

  /// Returns the exit status, or throws.
  [[nodiscard]] virtual int run(const Invocation& invocation) = 0;
};

}  // namespace distinit::cli

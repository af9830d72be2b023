#include "cli/command_line.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>
#include <distinit/context.hpp>
#include <span>
#include <sstream>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "options/values.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

struct Subcommand {
  const CommandEntry* entry;
  std::unique_ptr<Command> command;
  CLI::App* parser;
};

/// Converts values here, since CLI11 would read "010" as eight.
template <class Value>
Value parsed(const std::string& name, const std::string& text) {
  if constexpr (std::is_same_v<Value, Seconds>) {
    if (const auto time = detail::parse_duration(text)) return *time;
    detail::fail_input("{} cannot be {}; use seconds, or a time such as 5min", name,
                       detail::in_quotes(text));
  } else if constexpr (std::is_same_v<Value, double>) {
    const auto gap = detail::parse_number<double>(detail::trimmed(text));
    if (gap && *gap >= 0 && *gap < 1) return *gap;
    detail::fail_input("{} cannot be {}; give a relative gap from 0 up to 1, such as 1e-4", name,
                       detail::in_quotes(text));
  } else if constexpr (std::is_integral_v<Value>) {
    if (const auto number = detail::parse_number<Value>(detail::trimmed(text))) return *number;
    detail::fail_input("{} cannot be {}; use a whole number", name, detail::in_quotes(text));
  } else {
    return text;
  }
}

void add_argument(CLI::App& parser, const Argument& argument) {
  std::visit(
      [&]<class Value>(Value* target) {
        if constexpr (std::is_same_v<Value, bool>) {
          parser.add_flag(argument.name, *target, argument.help);
        } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
          const auto append = [target](const std::string& text) { target->push_back(text); };
          parser.add_option_function<std::string>(argument.name, append, argument.help)
              ->type_name(argument.value_name)
              ->trigger_on_parse();
        } else {
          const auto store = [target, name = argument.name.substr(0, argument.name.find(','))](
                                 const std::string& text) {
            *target = parsed<typename Value::value_type>(name, text);
          };
          parser.add_option_function<std::string>(argument.name, store, argument.help)
              ->type_name(argument.value_name)
              ->required(!argument.name.starts_with('-'));
        }
      },
      argument.target);
}

Subcommand add_subcommand(CLI::App& app, const CommandEntry& entry) {
  Subcommand result{&entry, entry.make(),
                    app.add_subcommand(std::string(entry.name), std::string(entry.summary))};
  for (const Argument& argument : result.command->arguments()) {
    add_argument(*result.parser, argument);
  }
  std::string footer = entry.takes_program ? "End with: -- PROGRAM [ARGS...]\n\n" : "";
  if (entry.is_launcher) {
    footer =
        "End with: SCRIPT.py, -m MODULE or PROGRAM, and its arguments\n\n"
        "Set distinit's options as variables, as in: DISTINIT_SEED=42 distinit run -n 2 train.py";
  }
  if (entry.takes_library_flags) footer += Flags::help();
  result.parser->footer(footer);
  return result;
}

/// The index of the first word after the flags of `distinit run`. This also rewrites mpirun's
/// spellings, such as -np, with two dashes, because CLI11 has no long flags with one dash.
std::size_t end_of_flags(const CLI::App& parser, std::span<char*> words) {
  static std::array<std::string, 3> long_flags{"--np", "--host", "--hostfile"};
  std::size_t at = 2;  // After "distinit run".
  for (; at < words.size(); ++at) {
    const std::string_view word = words[at];
    if (!word.starts_with('-') || word == "--" || word == "-m") break;
    for (std::string& flag : long_flags) {
      if (word == flag.substr(1)) words[at] = flag.data();
    }
    const CLI::Option* const option = parser.get_option_no_throw(words[at]);
    if (option != nullptr && option->get_items_expected_min() > 0) ++at;
  }
  return std::min(at, words.size());
}

/// Removes the user's program and the library's flags from the command line, and returns them.
Invocation take_invocation(const Subcommand& chosen, int& argc, char** argv) {
  const CommandEntry& entry = *chosen.entry;
  Invocation invocation;
  if (entry.takes_program) {
    const std::span words(argv, static_cast<std::size_t>(argc));
    const auto end = entry.is_launcher
                         ? words.begin() + static_cast<int>(end_of_flags(*chosen.parser, words))
                         : std::find(words.begin(), words.end(), std::string_view("--"));
    if (end != words.end())
      invocation.program.assign(end + (*end == std::string_view("--") ? 1 : 0), words.end());
    argc = static_cast<int>(end - words.begin());
  }
  if (entry.takes_library_flags) invocation.flags = Flags(argc, argv);
  return invocation;
}

/// Prints the parser's message and returns the exit status. --help and --version also end here.
int explain(const CLI::App& app, const CLI::Error& error) {
  std::ostringstream text;
  const int status = app.exit(error, text);
  print_result(text.view());
  return status == 0 ? exit_ok : exit_unusable;
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Starts and checks training jobs that give the same bits on any number of ranks.",
               "distinit");
  app.set_version_flag("--version", fmt::format("distinit {}", version()));
  app.require_subcommand(0, 1);

  std::optional<Subcommand> chosen;
  std::vector<Subcommand> others;
  for (const CommandEntry& entry : commands) {
    if (argc > 1 && entry.name == argv[1]) {
      chosen = add_subcommand(app, entry);
    } else {
      others.push_back(add_subcommand(app, entry));
    }
  }
  const Invocation invocation = chosen ? take_invocation(*chosen, argc, argv) : Invocation{};
  const bool lacks_program = chosen && chosen->entry->takes_program && invocation.program.empty();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError& error) {
    // Unless they start with a flag, the extra words are a program that lacks its `--`.
    const std::vector<std::string> extras = app.remaining(/*recurse=*/true);
    const bool has_unknown_flag = !extras.empty() && extras.front().starts_with('-');
    if (!lacks_program || has_unknown_flag) return explain(app, error);
  } catch (const CLI::ParseError& error) {
    return explain(app, error);
  }
  if (!chosen) {
    fmt::print(stderr, "{}", app.help());
    return exit_unusable;
  }
  if (lacks_program) {
    detail::fail_input("no program to run; end the command with: {}PROGRAM [ARGS...]",
                       chosen->entry->is_launcher ? "" : "-- ");
  }

  return chosen->command->run(invocation);
}

}  // namespace

int run_command_line(int argc, char** argv) try {
  const int status = parse_and_run(argc, argv);
  require_result_written();
  return status;
} catch (const std::exception& error) {
  static_cast<void>(report_failure(error));
  return exit_unusable;
}

}  // namespace distinit::cli

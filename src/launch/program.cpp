#include "launch/program.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <sstream>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

bool can_be_run(const std::filesystem::path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

/// Whether `env` would do more than start `command`. It would if the command begins with an option
/// or an assignment, or if it has quotes, escapes, variables or a comment.
bool needs_env(const std::vector<std::string>& command) {
  if (command.empty()) return false;
  return command.front().starts_with('-') || command.front().find('=') != std::string::npos ||
         std::ranges::any_of(command, [](const std::string& word) {
           return word.starts_with('#') || word.find_first_of(R"("'\$)") != std::string::npos;
         });
}

}  // namespace

std::filesystem::path find_program(const std::string& name,
                                   const detail::Environment& environment) {
  if (name.find('/') != std::string::npos) return can_be_run(name) ? name : "";
  const std::string path = detail::raw_variable(environment, "PATH").value_or("/bin:/usr/bin");
  for (const std::filesystem::path folder : detail::split(path, ':')) {
    if (can_be_run(folder / name)) return folder / name;
  }
  return {};
}

std::filesystem::path require_program(const std::string& name,
                                      const detail::Environment& environment) {
  if (auto found = find_program(name, environment); !found.empty()) return found;
  if (name.find('/') == std::string::npos) {
    detail::fail_input("cannot run {}: it is not on this host's PATH; give its whole path",
                       detail::in_quotes(name));
  }
  detail::fail_input("cannot run {}: {}", detail::in_quotes(name),
                     access(name.c_str(), F_OK) == 0
                         ? "it is not an executable file; use chmod +x, or name its interpreter"
                         : "there is no such file on this host");
}

std::vector<std::string> interpreter_for_emulator(const std::filesystem::path& program) {
  std::array<char, 256> line{};
  std::ifstream(program).getline(line.data(), line.size());
  if (!std::string_view(line.data()).starts_with("#!")) return {};
  std::istringstream text(line.data() + 2);
  std::string interpreter;
  std::string rest;
  if (!(text >> interpreter)) return {};
  std::getline(text, rest);
  // The kernel passes the rest of the line as one argument.
  const std::string argument(detail::trimmed(rest));
  if (argument.empty()) return {interpreter};
  if (!interpreter.ends_with("/env")) return {interpreter, argument};

  std::istringstream command(argument.substr(argument.starts_with("-S") ? 2 : 0));
  std::vector<std::string> words(std::istream_iterator<std::string>{command}, {});
  if (needs_env(words)) {
    detail::fail_input(
        "cannot run {} on an emulated CPU, because its first line, {}, gives env options, "
        "variables, quotes or a comment; export any variables, and name the interpreter on the "
        "command line, as in 'python3 train.py'",
        detail::in_quotes(program.string()), detail::in_quotes(line.data()));
  }
  return words;
}

std::vector<std::string> in_emulator(std::vector<std::string> emulator,
                                     std::span<const std::string> program,
                                     const detail::Environment& environment) {
  if (emulator.empty()) return {program.begin(), program.end()};
  const std::filesystem::path path = require_program(program.front(), environment);
  if (auto interpreter = interpreter_for_emulator(path); !interpreter.empty()) {
    interpreter.front() = require_program(interpreter.front(), environment);
    emulator.insert(emulator.end(), interpreter.begin(), interpreter.end());
  }
  emulator.push_back(path);
  emulator.insert(emulator.end(), program.begin() + 1, program.end());
  return emulator;
}

}  // namespace distinit::cli

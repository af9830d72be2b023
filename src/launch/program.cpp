#include "launch/program.hpp"

#include <unistd.h>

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

/// The words of a script's #! line, without `env`. Empty for a binary.
std::vector<std::string> interpreter_of(const std::filesystem::path& path) {
  std::array<char, 256> line{};
  std::ifstream(path).getline(line.data(), line.size());
  if (!std::string_view(line.data()).starts_with("#!")) return {};
  std::istringstream text(line.data() + 2);
  std::vector<std::string> words(std::istream_iterator<std::string>{text}, {});
  if (words.size() > 1 && words.front().ends_with("/env"))
    words.erase(words.begin(), words.begin() + (words[1] == "-S" ? 2 : 1));
  return words;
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

std::vector<std::string> in_emulator(std::vector<std::string> emulator,
                                     std::span<const std::string> program,
                                     const detail::Environment& environment) {
  if (emulator.empty()) return {program.begin(), program.end()};
  const std::filesystem::path path = require_program(program.front(), environment);
  if (std::vector<std::string> interpreter = interpreter_of(path); !interpreter.empty()) {
    interpreter.front() = require_program(interpreter.front(), environment);
    emulator.insert(emulator.end(), interpreter.begin(), interpreter.end());
  }
  emulator.push_back(path);
  emulator.insert(emulator.end(), program.begin() + 1, program.end());
  return emulator;
}

}  // namespace distinit::cli

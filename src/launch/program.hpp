#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "support/environment.hpp"

// Finds the program that `run`, `check` or `exec` is about to start.

namespace distinit::cli {

/// Looks for `name` as a shell would. Empty unless it is a file that can be run.
[[nodiscard]] std::filesystem::path find_program(const std::string& name,
                                                 const detail::Environment& environment);

/// Like `find_program`, but throws an input error that says what is wrong.
std::filesystem::path require_program(const std::string& name,
                                      const detail::Environment& environment);

/// The interpreter that a script's #! line names, and its arguments. Empty for a binary. It leaves
/// out `env`, whose child would run outside the emulator. Throws an input error if the line needs
/// `env` for more than a search of PATH.
std::vector<std::string> interpreter_for_emulator(const std::filesystem::path& program);

/// The command that runs `program` in `emulator`, or `program` itself if that is empty. QEMU takes
/// only the path of a binary, so this searches PATH and follows a script's #! line.
[[nodiscard]] std::vector<std::string> in_emulator(std::vector<std::string> emulator,
                                                   std::span<const std::string> program,
                                                   const detail::Environment& environment);

}  // namespace distinit::cli

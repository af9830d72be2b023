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

/// The command that runs `program` in `emulator`, or `program` itself if that is empty. QEMU takes
/// only the path of a binary, so this searches PATH and follows a script's #! line.
[[nodiscard]] std::vector<std::string> in_emulator(std::vector<std::string> emulator,
                                                   std::span<const std::string> program,
                                                   const detail::Environment& environment);

}  // namespace distinit::cli

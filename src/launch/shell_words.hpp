#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Quotes the commands that `run` and `check` pass through a shell, and splits `--launcher`.

namespace distinit::cli {

/// A command line from which a POSIX shell gets back exactly these words.
[[nodiscard]] std::string as_shell_words(std::span<const std::string> words);

/// Splits a command at blanks, with a shell's quotes and backslashes but none of its expansions.
[[nodiscard]] std::vector<std::string> split_command(std::string_view text);

}  // namespace distinit::cli

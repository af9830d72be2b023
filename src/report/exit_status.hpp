#pragma once

// The exit statuses of the `distinit` command.

namespace distinit::cli {

inline constexpr int exit_ok = 0;
/// Runs or ranks differ, or `doctor` found a problem.
inline constexpr int exit_found_problem = 1;
/// Bad usage, bad input, a command that failed to run, or nothing to compare.
inline constexpr int exit_unusable = 2;

}  // namespace distinit::cli

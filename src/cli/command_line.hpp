#pragma once

namespace distinit::cli {

/// The whole of the `distinit` command. Returns its exit status.
[[nodiscard]] int run_command_line(int argc, char** argv);

}  // namespace distinit::cli

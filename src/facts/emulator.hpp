#pragma once

#include <string>
#include <vector>

namespace distinit::detail {

/// If this process runs in QEMU's user-mode emulator with a chosen CPU, returns QEMU's command line
/// without the program, such as {"/usr/bin/qemu-x86_64", "-cpu", "Haswell"}. Otherwise the list is
/// empty. Put these words before a command for exec, or that command runs on the real CPU.
[[nodiscard]] std::vector<std::string> emulator_command();

}  // namespace distinit::detail

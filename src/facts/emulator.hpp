#pragma once

#include <string>
#include <vector>

namespace distinit::detail {

/// If QEMU's user-mode emulator runs this process on a chosen CPU, its command without the program,
/// such as
/// {"/usr/bin/qemu-x86_64", "-cpu", "Haswell"}. A program that replaces this process would run on
/// the real CPU, unless it is put behind these words.
[[nodiscard]] std::vector<std::string> emulator_command();

}  // namespace distinit::detail

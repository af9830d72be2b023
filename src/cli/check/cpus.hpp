#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "launch/supervisor.hpp"

namespace distinit::cli {

/// A CPU that `check` runs the program on.
struct Cpu {
  std::string name = "native";
  /// The words before the program. Empty for the real CPU.
  std::vector<std::string> emulator{};
};

/// The CPUs in a list such as "native,Haswell" that need an emulator. Each is tried once, with
/// QEMU's output going to `log`. Throws an input error if QEMU is missing or cannot emulate one.
[[nodiscard]] std::vector<Cpu> emulated_cpus(std::string_view list, Supervisor& supervisor,
                                             const std::filesystem::path& log);

}  // namespace distinit::cli

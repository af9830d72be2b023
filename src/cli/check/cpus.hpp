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

/// The emulated ones of a list such as "native,Haswell". Tries each, with its output in `log`, and
/// throws an input error if QEMU is missing or cannot be that CPU.
[[nodiscard]] std::vector<Cpu> emulated_cpus(std::string_view list, Supervisor& supervisor,
                                             const std::filesystem::path& log);

}  // namespace distinit::cli

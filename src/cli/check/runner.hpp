#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/check/launcher.hpp"
#include "cli/command.hpp"
#include "report/report.hpp"

namespace distinit::cli {

inline constexpr Seconds default_run_timeout{1800};

/// What the user asked of `check`.
struct CheckRequest {
  Invocation invocation{};
  /// One for each run, so the first layout is listed twice.
  std::vector<Layout> layouts{};
  std::optional<std::string> cpus{};
  Launcher launcher{};
  std::vector<std::string> outputs{};
  std::optional<std::string> keep{};
  std::optional<Seconds> timeout{};
  bool torch = false;
  std::optional<double> tolerance{};
  std::optional<std::int64_t> steps{};
};

/// Runs the program on each layout and CPU, and shows its progress. Throws `Interrupted` after
/// Ctrl-C.
[[nodiscard]] Report run_check(const CheckRequest& request);

}  // namespace distinit::cli

#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// The flags `--json`, `--junit` and `--html`, which `check` and `diff` share. This writes the
/// report in the forms that they ask for.
class ReportTargets {
 public:
  [[nodiscard]] std::vector<Argument> arguments();

  /// Throws if a report's file cannot be written or is one of `inputs`. Call it before any run.
  void check(std::span<const std::filesystem::path> inputs) const;

  /// Prints the report and writes its files. Returns the exit status for its verdict.
  [[nodiscard]] int deliver(const Report& report) const;

 private:
  bool json_ = false;
  std::optional<std::string> junit_;
  std::optional<std::string> html_;
};

}  // namespace distinit::cli

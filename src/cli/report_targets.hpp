#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "report/report.hpp"

namespace distinit::cli {

/// The flags that say where a report goes.
class ReportTargets {
 public:
  [[nodiscard]] std::vector<Argument> arguments();

  /// Throws, before any time is spent, if a file cannot be written or is one of `inputs`.
  void check(std::span<const std::filesystem::path> inputs) const;

  /// Returns the exit status.
  [[nodiscard]] int deliver(const Report& report) const;

 private:
  bool json_ = false;
  std::optional<std::string> junit_;
  std::optional<std::string> html_;
};

}  // namespace distinit::cli

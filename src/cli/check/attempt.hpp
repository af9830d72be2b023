#pragma once

#include <string>
#include <vector>

#include "cli/check/cpus.hpp"
#include "cli/check/files.hpp"
#include "cli/check/layout.hpp"
#include "launch/supervisor.hpp"

namespace distinit::cli {

/// One run of the checked program, after it has ended and before it has been judged.
struct Attempt {
  struct Output {
    /// The path as the user gave it to `--output`.
    std::string name;
    bool is_written = false;
  };

  /// Such as "layout 2 again".
  std::string name{};
  Layout layout;
  Cpu cpu{};
  RunFiles files;
  ChildEnd end{};
  bool has_simulated_hosts = false;
  std::vector<Output> outputs{};
  /// Under `--torch`, why the run's recording cannot be compared.
  std::string tracer_failure{};
};

/// Why the program did not run to its end. Empty if it did.
[[nodiscard]] std::string failure_of_process(const Attempt& attempt);

}  // namespace distinit::cli

#pragma once

#include <string>
#include <vector>

namespace distinit::cli {

/// The programs that go with this copy of distinit.
struct Installation {
  /// The words that start the `distinit` command again.
  std::vector<std::string> own_command;
  std::string python;
  /// The launcher of the MPI that distinit uses.
  std::string mpirun;
};

/// The defaults suit a build from source. The Python package overwrites them as the command starts.
[[nodiscard]] Installation& installation();

}  // namespace distinit::cli

#include "launch/installation.hpp"

#include <unistd.h>

#include <filesystem>

namespace distinit::cli {

Installation& installation() {
  static Installation own{.own_command = {std::filesystem::read_symlink("/proc/self/exe")},
                          .python = "python3",
                          .mpirun = access(DISTINIT_BUILT_WITH_MPIRUN, X_OK) == 0
                                        ? DISTINIT_BUILT_WITH_MPIRUN
                                        : "mpirun"};
  return own;
}

}  // namespace distinit::cli

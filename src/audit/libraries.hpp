#pragma once

#include <map>
#include <string>

namespace distinit::detail {

/// The versions of the program and of those loaded libraries that can change bits, by name. Loads
/// nothing and does not start CUDA.
[[nodiscard]] std::map<std::string, std::string> loaded_libraries();

/// The thread counts that the loaded runtimes report, which a program may have changed itself.
[[nodiscard]] std::map<std::string, int> runtime_thread_counts();

}  // namespace distinit::detail

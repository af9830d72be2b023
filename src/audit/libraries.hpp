#pragma once

#include <map>
#include <string>

namespace distinit::detail {

/// The versions of the program and of those loaded libraries that can change bits, by name. Loads
/// nothing and does not start CUDA.
[[nodiscard]] std::map<std::string, std::string> loaded_libraries();

}  // namespace distinit::detail

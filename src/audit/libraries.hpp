#pragma once

#include <map>
#include <string>

namespace distinit::detail {

/// For a trace's header: the versions of the program, of MPI and of the well-known maths libraries
/// that are loaded, by name. Loads nothing and does not start CUDA.
[[nodiscard]] std::map<std::string, std::string> loaded_libraries();

}  // namespace distinit::detail

#pragma once

#include <set>
#include <string>
#include <utility>

namespace distinit::detail {

/// The file name of a caller, such as "libtorch_cpu.so", and the function that it calls.
using Rebound = std::set<std::pair<std::string, std::string>>;

/// Does for the libraries that are loaded already what LD_PRELOAD would have done: their calls go
/// to the functions that the library at `path` defines. Libraries that come later find them too.
/// Throws if it cannot be loaded.
Rebound load_in_front(const std::string& path);

}  // namespace distinit::detail

#pragma once

#include <set>
#include <string>
#include <utility>

namespace distinit::detail {

/// Pairs of a calling library's file name, such as "libtorch_cpu.so", and the redirected function.
using RedirectedCalls = std::set<std::pair<std::string, std::string>>;

/// Loads the library at `path` as if LD_PRELOAD had named it. Calls that loaded libraries make to
/// any function which it defines are redirected to it. It also enters the global scope, for
/// libraries that are loaded later. Throws if it cannot be loaded.
RedirectedCalls interpose_library(const std::string& path);

}  // namespace distinit::detail
